"""A checkpoint as a tree of arrays, with no need of the code that made it."""

import copy
from typing import Any

import jax
import numpy as np

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.reading import contents, entries
from jaxresume.checkpoint.reading.selection import Only, Selection, select
from jaxresume.errors import Refused, suggest
from jaxresume.messages import log
from jaxresume.run.checkpoints import StepChoice, choose, despite_pruning, reading
from jaxresume.storage.files import PathLike


def restore(
    path: PathLike,
    step: StepChoice = "latest",
    *,
    only: Only = None,
    dtype: Any = None,
    like: Tree = None,
) -> Tree:
    """The state in a run, a folder of steps or any Orbax checkpoint, checked as far as it can be.

    Args:
        path: A run, a folder of steps, or one checkpoint; on a disk or in a bucket.
        step: A number, "latest", "best", "min:METRIC" or "max:METRIC".
        only: A subtree, such as "params", or a list of them.
        dtype: Casts the floating-point arrays.
        like: A tree whose structure and shardings the result takes. Without it, the result is
            dicts and lists of JAX arrays on the default device.

    Raises:
        Refused: There is no such step or subtree, or `like` does not fit.
        ReadFailed: The storage did not answer.
        errors.Error: The checkpoint is damaged.

    Example:
        >>> params = jr.restore("runs/a", "best", only="params", dtype="bfloat16")
    """

    def attempt() -> Tree:
        source = choose(path, step)
        with reading(source):
            chosen = select(contents.sound(source), only, dtype)
            if chosen.for_inference().averaged:
                log.warning(
                    "These are the weights that a schedule-free optimizer trains on. For those to "
                    "evaluate, use `jaxresume restore --only params`."
                )
            return _as_stored(chosen) if like is None else _as_given(chosen, like)

    return despite_pruning(attempt)


def _as_stored(chosen: Selection) -> Tree:
    values = {keys: copy.copy(value) for keys, value in chosen.layout.constants.items()}
    values.update({entry.keys: _load(chosen, name) for name, entry in chosen.layout.arrays.items()})
    return values.popitem()[1] if chosen.is_leaf else entries.nested(values)


def _as_given(chosen: Selection, like: Tree) -> Tree:
    arrays, texts = chosen.layout.arrays, chosen.layout.texts

    def find(name: str, leaf: Any) -> str:
        name = name or (next(iter(chosen.sources)) if chosen.is_leaf else name)
        if name not in arrays and name not in texts and leaves.is_data(leaf):
            raise Refused(f"The checkpoint has no leaf {name!r}. {suggest(name, arrays)}")
        if name in arrays and arrays[name].as_seen()[1] != list(np.shape(leaf)):
            raise Refused(
                f"{name} is stored as {arrays[name]}, but `like` has {list(np.shape(leaf))}."
            )
        return name

    def load(name: str, leaf: Any) -> Any:
        # A leaf that is not data, such as a function, is in no checkpoint.
        return _load(chosen, name, leaf) if name in arrays else texts.get(name, leaf)

    return jax.tree.map(load, leaves.map_named(find, like), like)


def _load(chosen: Selection, name: str, like: Any = None) -> Any:
    entry, sharding = chosen.layout.arrays[name], getattr(like, "sharding", None)
    array = entries.joined(entry, chosen.pieces_of(name))
    if entry.scalar:
        return array.item()
    if entry.key_impl:
        # A key implementation that the program defines cannot be looked up by its name.
        own = leaves.is_key(like) and str(like.dtype) == f"key<{entry.key_impl}>"
        impl, dtype = (None, like.dtype) if own else (entry.key_impl, None)
        keys = jax.random.wrap_key_data(jax.device_put(array), impl=impl, dtype=dtype)
        return jax.device_put(keys, sharding)
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array  # JAX would cut it to 32 bits.
    return jax.device_put(array, sharding)
