"""What the settings in a checkpoint say of its model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jaxresume.storage.documents import Document
from jaxresume.training import lora


@dataclass(frozen=True)
class Lora:
    """A run's `train.lora`."""

    rank: int
    alpha: float
    adapters: dict[str, tuple[str, str]]  # for each weight that has one, its two matrices' names
    also_train: Sequence[str]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def lora_of(settings: Document, weights: Collection[str]) -> Lora | None:
    """None for a run without `train.lora`, even if its model has weights with such names."""
    if settings.get("train.lora.rank") is None:
        return None
    rank, alpha = settings["train.lora.rank"], settings["train.lora.alpha"]
    also_train = settings.get("train.lora.also_train") or ()
    return Lora(rank, alpha, lora.adapters_among(weights), also_train)


def task_keys(settings: Document) -> Document:
    """The keys under `task`. One that holds a mapping is there both whole and by dotted keys."""
    flat = {key.removeprefix("task."): x for key, x in settings.items() if key.startswith("task.")}
    nested: Document = {}
    for key in (key for key in flat if "." in key):
        *parents, last = key.split(".")
        place = nested
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = flat[key]
    return flat | nested
