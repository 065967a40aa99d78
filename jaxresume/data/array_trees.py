"""Tell a pytree of arrays, whose rows are the records, from a sequence of records."""

from collections import UserList
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxresume.data import pytrees
from jaxresume.errors import Refused
from jaxresume.messages import log

# A tuple or list with more items holds rows or records, and not columns.
_MOST_COLUMNS = 32


class ArrayTree(NamedTuple):
    columns: Mapping[str, object]  # the leaves, by name
    structure: PyTreeDef | None  # None for a flat dict


def as_array_tree(source: object) -> ArrayTree | None:
    """The columns of a dict, tuple, namedtuple, registered class or bare array. None for others."""
    if isinstance(source, Mapping):
        if _is_flat(source):
            return ArrayTree(source, None)
    elif not _is_tree(source):
        return None
    leaves, structure = jax.tree.flatten(_with_dicts(source), _is_rows)
    columns = dict(zip(pytrees.names(structure), leaves, strict=True))
    if len(columns) < len(leaves):
        raise Refused("Two arrays of the source have the same path. Take the slash out of a key.")
    return ArrayTree(columns, structure)


def for_transform(source: object, batch_size: int) -> object:
    """Decide whether a list or tuple of arrays holds columns or records, given a transform.

    A transform can make a record from an array of any shape. So each array is taken for a record
    if there are more arrays than the batch size, or if they differ in length.
    """
    if not (isinstance(source, list | tuple) and _is_tree(source)) or hasattr(source, "_fields"):
        return source
    lengths = {len(leaf) for leaf in jax.tree.leaves(source, _is_rows)}
    is_a_batch = len(source) > max(batch_size, 2)
    return UserList(source) if is_a_batch or len(lengths) > 1 else source


def _is_tree(source: object) -> bool:
    if type(source) is tuple:
        are_records = all(isinstance(x, Mapping) and x.keys() == source[0].keys() for x in source)
        leaves = jax.tree.leaves(source, _is_rows)
        return _holds_columns(source) and not are_records and all(map(_has_rows, leaves))
    if type(source) is list:
        return _is_list_of_columns(source)
    if isinstance(source, np.ndarray | tuple):
        return True
    is_sequence = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return source is not None and not is_sequence and pytrees.is_node(source)


def _is_list_of_columns(items: list[Any]) -> bool:
    """Whether a list has equally long arrays that differ in type or in their number of axes."""
    if not (0 < len(items) <= _MOST_COLUMNS and all(getattr(x, "ndim", 0) for x in items)):
        return False
    if len({len(x) for x in items}) > 1:
        return False
    if len({(x.ndim, getattr(x, "dtype", None)) for x in items}) > 1:
        return True
    if len(items) == 2 < len(items[0]):
        log.warning(
            "The source is a list of two arrays, and is read as two records. If their rows are "
            "the records, give a tuple: (x, y)."
        )
    return False


def _is_flat(source: Mapping[str, object]) -> bool:
    """Whether each value is one column. A short list of arrays is one if its length fits."""
    values = list(source.values())
    if any(pytrees.is_node(x) and not (type(x) in (list, tuple) and x != ()) for x in values):
        return False
    short = [x for x in values if isinstance(x, list | tuple) and _holds_columns(x)]
    return not short or (
        len({len(x) if isinstance(x, Sized) else None for x in values}) == 1
        and not all(type(x) is tuple for x in values)
        and all(len({getattr(row, "shape", id(row)) for row in x}) == 1 for x in short)
    )


def _holds_columns(items: list[object] | tuple[object, ...]) -> bool:
    is_short = 0 < len(items) <= _MOST_COLUMNS
    return is_short and any(
        _has_rows(x) if not pytrees.is_node(x) else not pytrees.is_plain(x) for x in items
    )


def _is_rows(value: Any) -> bool:
    """Whether a list or tuple is one column."""
    return type(value) in (list, tuple) and value != () and not _holds_columns(value)


def _has_rows(leaf: object) -> bool:
    return bool(getattr(leaf, "ndim", 0)) or _is_rows(leaf)


def _with_dicts(tree: object) -> object:
    """Turn each mapping into a dict. JAX would treat others, such as an .npz file, as leaves."""
    top = dict(tree) if isinstance(tree, Mapping) else tree
    return jax.tree.map(
        lambda x: _with_dicts(x) if isinstance(x, Mapping) else x, top, is_leaf=_is_rows
    )
