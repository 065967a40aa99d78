"""TPU slices by the names that Google Cloud gives them."""

import importlib.util
import math
from dataclasses import dataclass
from typing import Any

from jaxresume import extras
from jaxresume.errors import Refused

_GIB = 2**30
_CHIPS_ON_A_HOST = 4
_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")


@dataclass(frozen=True)
class _Generation:
    memory: int  # bytes on each chip
    cores: int  # on each chip. A slice's name counts cores, but JAX sees one device for each chip.
    shapes: tuple[str, ...]


_GENERATIONS = {
    "v4": _Generation(32 * _GIB, 2, _CUBIC),
    "v5e": _Generation(16 * _GIB, 1, _FLAT),
    "v5p": _Generation(95 * _GIB, 2, _CUBIC),
    "v6e": _Generation(32 * _GIB, 1, _FLAT),
}
KINDS = tuple(_GENERATIONS)


@dataclass(frozen=True)
class Slice:
    name: str
    shape: str
    chips: int
    memory: int
    megacore: bool
    note: None = None

    def require_compiler(self) -> None:
        if importlib.util.find_spec("libtpu") is None:
            raise extras.missing("plan needs the TPU compiler, which runs on x86-64 Linux", "tpu")

    def environment(self, folder: str) -> dict[str, str]:
        """The variables for the compiler's process."""
        return {
            # With these three set, libtpu does not query the cloud's metadata server.
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ACCELERATOR_TYPE": self.name.replace("v5e", "v5litepod"),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_LOG_DIR": folder,
        }

    def topology(self) -> dict[str, Any]:
        """The arguments of JAX's `get_topology_desc`."""
        options: dict[str, object] = {"platform": "tpu", "topology_name": self.shape}
        if self.megacore:
            options["chip_config_name"] = "megacore"
        if self.chips == 1:
            options["chips_per_host_bounds"] = (1, 1, 1)
        return options


def find(kind: str, size: int) -> Slice:
    generation = _GENERATIONS[kind]
    shapes = {math.prod(map(int, s.split("x"))) * generation.cores: s for s in generation.shapes}
    if size not in shapes:
        known = ", ".join(map(str, shapes))
        raise Refused(f"plan does not know the slice {kind}-{size}. Sizes: {known}.")
    chips, shape = size // generation.cores, f"{kind}:{shapes[size]}"
    return Slice(f"{kind}-{size}", shape, chips, generation.memory, generation.cores > 1)


def chips_and_hosts(kind: str, size: int) -> tuple[int, int]:
    generation = _GENERATIONS[kind]
    is_flat = generation.shapes is _FLAT
    if is_flat and size in (1, 4, 8):  # These slices have a single host with all the chips.
        return size, 1
    on_a_host = _CHIPS_ON_A_HOST * generation.cores
    if not size or size % on_a_host:
        raise Refused(f"There is no {kind}-{size}. Its size must be a multiple of {on_a_host}.")
    return size // generation.cores, size // on_a_host
