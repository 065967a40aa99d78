"""What a checkpoint and its run have recorded of their model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jaxresume.checkpoint.manifest import Manifest
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.tasks import origins
from jaxresume.training import lora, patterns

_PARAMS = "params/"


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

    def trains_whole(self, weight: str) -> bool:
        return any(patterns.matches(pattern, weight) for pattern in self.also_train)


def lora_of(settings: Document, weights: Collection[str]) -> Lora | None:
    """The run's LoRA settings. None without `train.lora`, even if weights look like adapters."""
    if settings.get("train.lora.rank") is None:
        return None
    rank, alpha = settings["train.lora.rank"], settings["train.lora.alpha"]
    also_train = settings.get("train.lora.also_train") or ()
    return Lora(rank, alpha, lora.adapters_among(weights), also_train)


def task_keys(settings: Document) -> Document:
    """The keys under `task`. A mapping appears twice: as a nested dict, and by dotted keys."""
    flat = {key.removeprefix("task."): x for key, x in settings.items() if key.startswith("task.")}
    nested: Document = {}
    for key in (key for key in flat if "." in key):
        *parents, last = key.split(".")
        place = nested
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = flat[key]
    return flat | nested


def parameters(saved: Manifest) -> list[str]:
    """The names of the checkpoint's weights, without the prefix `params/`."""
    return [name.removeprefix(_PARAMS) for name in saved.leaves if name.startswith(_PARAMS)]


def base_model(step: Path, saved: Manifest) -> str | None:
    """The model that a LoRA run's frozen weights came from.

    This is the run's `init_from`, followed back through any LoRA runs on the same weights.
    """
    base = None
    for name, earlier in origins.starts(step, saved):
        base = name
        if earlier is None or _base_digests(earlier) != _base_digests(saved):
            break
    return base


def _base_digests(saved: Manifest) -> dict[str, str]:
    """The digests of a LoRA run's frozen weights. Empty for a run without LoRA."""
    names = parameters(saved)
    if (adapted := lora_of(saved.run.conditions.settings, names)) is None:
        return {}
    adapters = {name for pair in adapted.adapters.values() for name in pair}
    return {
        name: saved.digests[_PARAMS + name]
        for name in names
        if name not in adapters and not adapted.trains_whole(name)
    }
