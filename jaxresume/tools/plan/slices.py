"""TPU slices by the names that Google Cloud gives them."""

import math
import re
from dataclasses import dataclass

from jaxresume.errors import Refused

_GIB = 2**30
_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")


@dataclass(frozen=True)
class _Generation:
    memory: int  # of a chip
    cores: int  # A slice's name counts these. Two on one chip act as one device.
    shapes: tuple[str, ...]


_GENERATIONS = {
    "v4": _Generation(32 * _GIB, 2, _CUBIC),
    "v5e": _Generation(16 * _GIB, 1, _FLAT),
    "v5p": _Generation(95 * _GIB, 2, _CUBIC),
    "v6e": _Generation(32 * _GIB, 1, _FLAT),
}


@dataclass(frozen=True)
class Slice:
    name: str
    topology: str
    chips: int
    memory: int
    megacore: bool


def find(target: str) -> Slice:
    found = re.fullmatch(r"(\w+)-(\d+)", target.strip().lower().replace("v5litepod", "v5e"))
    if not found or found[1] not in _GENERATIONS:
        known = ", ".join(_GENERATIONS)
        raise Refused(f"Unknown target {target!r}. Name one of {known} and a size: v5e-16.")
    kind, generation = found[1], _GENERATIONS[found[1]]
    shapes = {math.prod(map(int, s.split("x"))) * generation.cores: s for s in generation.shapes}
    if (size := int(found[2])) not in shapes:
        raise Refused(f"There is no plan for {target}. Sizes: {', '.join(map(str, shapes))}.")
    chips, topology = size // generation.cores, f"{kind}:{shapes[size]}"
    return Slice(f"{kind}-{size}", topology, chips, generation.memory, generation.cores > 1)
