"""Tell a pipeline from other data, and handle what is special about each library."""

import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import grain
import numpy as np

from jaxresume.data import pytrees
from jaxresume.data.mixture import Mixture
from jaxresume.data.own_sources import parts_of
from jaxresume.errors import Refused

_STATELESS = (types.GeneratorType, list, tuple, str, bytes, Mapping, np.ndarray)
_WHAT_IS_TAKEN = (
    "a jr.Stream, a Grain dataset of batches, an iterable with state_dict() and "
    "load_state_dict(), or one whose iterator has get_state() and set_state()"
)


def require_iterable(dataset: object) -> None:
    """Refuse an object that is clearly not a pipeline, without iterating it."""
    is_iterable = isinstance(dataset, Iterable)
    if not is_iterable or (isinstance(dataset, _STATELESS) and not keeps_own_state(dataset)):
        raise no_state(dataset)


def no_state(dataset: object) -> Refused:
    if is_from(dataset, "torch.utils.data", "DataLoader"):
        way_out = "Replace it with torchdata's StatefulDataLoader, which takes the same arguments."
    elif isinstance(dataset, types.GeneratorType):
        way_out = (
            "Put the generator into a class that keeps its position. For Hugging Face's "
            "dataset.iter(n), pass dataset.batch(n)."
        )
    elif isinstance(dataset, list | tuple):
        way_out = "For a list of batches, pass grain.MapDataset.source(batches)."
    else:
        way_out = "For arrays, files or records, pass jr.Stream(data, batch_size=...)."
    return Refused(
        f"A {type(dataset).__name__} cannot save its position, so no run could resume it. "
        f"The data must be {_WHAT_IS_TAKEN}. {way_out}"
    )


def keeps_own_state(dataset: object) -> bool:
    """Whether the dataset itself holds the position, and so allows only one pass at a time."""
    pairs = (("state_dict", "load_state_dict"), ("get_state", "set_state"))
    return any(hasattr(dataset, get) and hasattr(dataset, put) for get, put in pairs)


def is_sequential(data: object) -> bool:
    """Whether `data` can only be iterated. Then it cannot be the source of a `Stream`."""
    has_random_access = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return isinstance(data, Iterable) and not (has_random_access or isinstance(data, Mixture))


def grain_batch_size(data: object) -> int | None:
    """The size that a Grain `MapDataset` was last batched to, if it was."""
    if not isinstance(data, grain.MapDataset):
        return None
    if type(data).__name__ == "BatchMapDataset":
        return int(data._batch_size)
    return next(filter(None, map(grain_batch_size, data.parents)), None)


def is_hugging_face(dataset: object) -> bool:
    return is_from(dataset, "datasets", "IterableDataset")


def with_stacked_columns(batch: object, dataset: object) -> object:
    """Stack the columns of a Hugging Face batch. JAX would treat each row in a list as a leaf."""
    if not (is_hugging_face(dataset) and isinstance(batch, Mapping)):
        return batch
    return {key: _stacked(column) for key, column in batch.items()}


def _stacked(rows: object) -> object:
    if not (isinstance(rows, list) and rows) or pytrees.is_list_of_values(rows):
        return rows
    if isinstance(rows[0], Mapping):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return pytrees.as_array(rows, "A column of the batch")


def is_from(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a library that is not imported unless the program has done so."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def known_flaw(dataset: object) -> str | None:
    """Why this pipeline will not resume exactly, where that can be seen beforehand."""
    for part in parts_of(dataset):
        if type(part).__name__ == "BufferShuffledExamplesIterable":
            return (
                "Hugging Face's shuffle() leaves its buffer out of the state, so a resume loses "
                "the examples in it. Shuffle the files beforehand, or use jr.Stream."
            )
        if is_from(part, "torch.utils.data", "DataLoader") and not getattr(part, "in_order", True):
            return "With in_order=False, its batches come in an order that no state describes."
        # A loader draws the order and then its workers' seed. A resume repeats only the first draw.
        generator = None if part is dataset else shuffling_generator(part)
        if generator is not None and generator is part.generator:
            return (
                "A StatefulDataLoader does not restore its generator fully, so if it is read more "
                "than once, the epochs after a resume get another order. Use jr.Epochs, and "
                "build a loader for each epoch with generator=torch.Generator().manual_seed(epoch)."
            )
    return None


def shuffling_generator(dataset: Any) -> Any:
    """The `torch.Generator` of a loader's sampler, or None."""
    is_loader = is_from(dataset, "torch.utils.data", "DataLoader")
    return getattr(dataset.sampler, "generator", None) if is_loader else None


def was_never_batched(dataset: object) -> bool:
    """Whether this is a Grain or Hugging Face dataset with no step that makes batches."""
    if is_hugging_face(dataset):
        return not any(vars(x).get("batched") for x in parts_of(dataset) if hasattr(x, "__dict__"))
    is_grain = isinstance(dataset, grain.MapDataset | grain.IterDataset)
    return is_grain and not any("Batch" in type(x).__name__ for x in parts_of(dataset))
