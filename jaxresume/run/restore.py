"""A checkpoint as a tree of arrays, with no need of the code that made it."""

import copy
from typing import Any

import jax
import numpy as np

from jaxresume.checkpoint import leaves, lora
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.reading import contents, entries, merged
from jaxresume.checkpoint.reading.selection import Only, Selection, names_in, select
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
    merge_lora: bool | None = None,
) -> Tree:
    """The state in a run, a folder of steps or any Orbax checkpoint, checked as far as it can be.

    Args:
        path: A run, a folder of steps, or one checkpoint; on a disk or in a bucket.
        step: A number, "latest", "best", "min:METRIC" or "max:METRIC".
        only: A subtree, such as "params", or a list of them.
        dtype: Casts the floating-point arrays.
        like: A tree whose structure and shardings the result takes. Without it, the result is
            dicts and lists of JAX arrays on the default device.
        merge_lora: For a run with `train.lora`. True adds each adapter in `params` to its weight,
            and leaves it out; `only="ema"` then gives the whole model with its averages. False
            gives the leaves as they are stored. So does the default, but with a warning.

    Raises:
        Refused: There is no such step or subtree, `like` does not fit, or it would drop LoRA's
            adapters and `merge_lora` is not given.
        ReadFailed: The storage did not answer.
        errors.Error: The checkpoint is damaged.

    Example:
        >>> params = jr.restore("runs/a", "best", only="params", dtype="bfloat16")
    """

    def attempt() -> Tree:
        source = choose(path, step)
        with reading(source):
            found = contents.read_checked(source)
            chosen = select(found, only, dtype)
            if chosen.for_inference().averaged:
                log.warning(
                    "These are the weights that a schedule-free optimizer trains on. For those to "
                    "evaluate, use `jaxresume restore --only params`."
                )
            if merge_lora:
                # The average has no frozen weights, so those come from `params`.
                ema = names_in(only) == ["ema"] and merged.scale_of(found) is not None
                chosen = merged.merged(select(found, "params", dtype) if ema else chosen, ema)
            elif merge_lora is None:
                _check_for_adapters(chosen, like)
            return _as_stored(chosen) if like is None else _as_given(chosen, like)

    return despite_pruning(attempt)


def _check_for_adapters(chosen: Selection, like: Tree) -> None:
    """Warn or refuse if the result would have a weight without its LoRA adapter."""
    # Such a model is the untuned base model, and nothing else would show that.
    adapters = lora.adapters_among(chosen.contents.layout.arrays)
    taken = {*chosen.sources.values()}
    if like is not None and not chosen.is_leaf:
        names = (leaves.name_of(path) for path, _ in jax.tree.leaves_with_path(like))
        taken = {chosen.sources[name] for name in names if name in chosen.sources}
    adapted = [name for name in adapters if name in taken]
    bare = [name for name in adapted if not taken.issuperset(adapters[name])]
    ways = "Pass merge_lora=True for the tuned weights, or merge_lora=False for the stored ones."
    if merged.scale_of(chosen.contents) is None:
        if bare and like is not None:
            log.warning(f"`like` takes {bare[0]} without its adapter, {adapters[bare[0]][0]}.")
    elif like is None and adapted:
        log.warning(f"This run's LoRA adapters are not added to their weights. {ways}")
    elif bare:
        raise Refused(
            f"This run has train.lora, and `like` takes {bare[0]} without its adapter, which "
            f"would give the model as it was before training. {ways}"
        )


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
    array = chosen.whole(name)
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
