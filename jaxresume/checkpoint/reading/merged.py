"""The weights of a run with `train.lora`, read with their adapters added."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from jaxresume.checkpoint import lora
from jaxresume.checkpoint.reading import entries
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.entries import Array
from jaxresume.checkpoint.reading.selection import Selection, cast_to
from jaxresume.errors import Refused


@dataclass(frozen=True)
class _Merged(Selection):
    adapters: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # by source
    scale: float = 0.0

    def pieces_of(self, name: str) -> Iterator[Array]:
        source = self.sources[name]
        if source not in self.adapters:
            yield from super().pieces_of(name)
            return
        weight, a, b = (
            entries.joined(self.contents.layout.arrays[x], self.contents.pieces(x))
            for x in (source, *self.adapters[source])
        )
        wide = weight.astype(np.promote_types(weight.dtype, np.float32), copy=False)
        whole = np.asarray(lora.merged_weight(wide, a, b, self.scale))
        yield cast_to(source, whole, self.layout.arrays[name].dtype)

    def whole(self, name: str) -> Array:
        if self.sources[name] not in self.adapters:
            return super().whole(name)
        return entries.joined(self.layout.arrays[name], self.pieces_of(name))


def scale_of(found: Contents) -> float | None:
    """alpha / rank, or None if the checkpoint does not record a `train.lora`."""
    settings = found.manifest.run.conditions.settings if found.manifest else {}
    rank = settings.get("train.lora.rank")
    return None if rank is None else float(settings["train.lora.alpha"] / rank)


def merged(chosen: Selection, ema: bool) -> Selection:
    """Add each adapter to its weight, and drop it. With `ema`, use averages where they exist."""
    stored, scale = chosen.contents.layout.arrays, scale_of(chosen.contents)
    adapters = lora.adapters_among(stored)
    if adapters and scale is None:
        raise Refused(
            f"{chosen.contents.path} has adapters, but does not record their alpha. To merge "
            "them, restore from the run that trained them with train.lora."
        )

    def source(name: str) -> str:
        average = f"ema/{name.removeprefix('params/')}"
        return average if ema and average in stored else name

    dropped = {name for pair in adapters.values() for name in pair}
    arrays = {n: x for n, x in chosen.layout.arrays.items() if chosen.sources[n] not in dropped}
    if chosen.layout.arrays and not arrays:
        raise Refused("`only` names nothing but adapters, and merge_lora leaves those out.")
    return _Merged(
        chosen.contents,
        replace(chosen.layout, arrays=arrays),
        {name: source(x) for name, x in chosen.sources.items() if x not in dropped},
        chosen.is_leaf,
        adapters={name: (source(a), source(b)) for name, (a, b) in adapters.items()},
        scale=scale or 0.0,
    )
