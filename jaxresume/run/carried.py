"""Leaves that are not data, such as an Equinox module's activation function.

No checkpoint holds them: a resume takes them from the state that it is passed. That is right only
if they hold no arrays and never change, so both are checked here.
"""

import copyreg
import enum
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused

# Values that never change, and that `==` compares.
_CONSTANT = (
    *(str, bytes, type, enum.Enum, types.ModuleType, types.CodeType, np.dtype),
    *(jax.Device, jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.PartitionSpec),
    jax.ShapeDtypeStruct,
)


class _HoldsArray(Exception):
    pass


def describe(tree: Tree) -> dict[str, Any]:
    """For each such leaf, a value that stays equal for as long as nothing in the leaf changes."""
    described: dict[str, Any] = {}
    known: dict[int, Any] = {}
    for name, leaf in leaves.not_data(tree).items():
        what = f"The state's leaf {name!r} is a {type(leaf).__name__}"
        try:
            described[name] = _describe(leaf, known)
        except _HoldsArray:
            raise Refused(
                f"{what}, which cannot be saved, and it holds an array that a resume would lose. "
                "Make the array a leaf: register the class as a pytree, or use "
                "jax.tree_util.Partial for a function. If no step changes the object, keep it "
                "outside the state. For random numbers, put a jax.random.key in the state."
            ) from None
        except Exception as error:
            raise Refused(
                f"{what}, which cannot be saved, and a change in it could not be noticed "
                f"({error}). If no step changes it, keep it outside the state. Otherwise store "
                "the parts that change as arrays or numbers."
            ) from error
    return described


def require_unchanged(before: dict[str, Any], tree: Tree, when: str) -> None:
    """Refuse if a leaf differs from `before`, which `describe` made. `when` is for the message."""
    now = describe(tree)
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise Refused(
            f"The state's leaf {changed[0]!r} has changed {when}. Only arrays and numbers are "
            "saved, so a resume would get the leaf's first value. Keep what changes as an array "
            "or a number, or derive it from run.step."
        )


def _describe(value: Any, known: dict[int, Any]) -> Any:
    if value is None or isinstance(value, _CONSTANT):
        return type(value), value
    if isinstance(value, int | float | complex | np.generic):
        return type(value), repr(value)  # NaN is not equal to itself.
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        raise _HoldsArray
    if _is_importable(value):
        return value
    if id(value) not in known:
        # The value is kept, so that no other object gets its id. It may also contain itself.
        known[id(value)] = value, "itself"
        parts = tuple(_describe(part, known) for part in _parts(value))
        is_set = isinstance(value, set | frozenset)
        known[id(value)] = value, (type(value), frozenset(parts) if is_set else parts)
    return known[id(value)][1]


def _is_importable(value: Any) -> bool:
    """Whether it is a function that a module defines, and so a part of the program."""
    module = sys.modules.get(getattr(value, "__module__", ""))
    return callable(value) and getattr(module, getattr(value, "__name__", ""), None) is value


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells]
    if type(value).__module__.startswith("jax") and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]  # What `jax.jit` and the like add to a function is a cache.
    # Ask the object for its parts with the protocol that `copy.copy` uses.
    reduce = copyreg.dispatch_table.get(type(value))
    parts = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return [parts]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
