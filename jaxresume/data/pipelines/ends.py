"""Recognise a pipeline that never ends, without reading it."""

import grain

from jaxresume.data.pipelines import kinds
from jaxresume.data.pipelines.epochs import Epochs

# An endless `MapDataset` has the length 2**63 - 1, which batching and sharding then divide.
_ENDLESS = 2**40


def is_endless(dataset: object) -> bool:
    """Whether the pipeline certainly repeats without end. False if there is any doubt."""
    if isinstance(dataset, Epochs):
        return dataset.epochs is None
    if isinstance(dataset, grain.MapDataset):
        return len(dataset) > _ENDLESS
    if isinstance(dataset, grain.IterDataset):
        kind = type(dataset)
        if not kind.__module__.startswith("grain.") or kind.__name__ == "LimitIterDataset":
            return False
        if kind.__name__ == "RepeatIterDataset" and getattr(dataset, "_num_epochs", 1) is None:
            return True
        return bool(dataset.parents) and all(map(is_endless, dataset.parents))
    part = getattr(dataset, "_ex_iterable", None) if kinds.is_hugging_face(dataset) else None
    while part is not None and type(part).__name__ != "TakeExamplesIterable":
        if type(part).__name__ == "RepeatExamplesIterable" and part.num_times is None:
            return True
        part = getattr(part, "ex_iterable", None)
    return False
