"""Machines with NVIDIA GPUs, described as XLA's compiler needs them when no card is there."""

import importlib.metadata
import os
import re
from dataclasses import dataclass
from typing import Any

from jaxresume import extras
from jaxresume.errors import Refused

_IN_A_MACHINE = 8
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_DEFAULT_SHARE = 0.75


@dataclass(frozen=True)
class _Card:
    """The figures are those of the SXM cards in XLA's own descriptions."""

    kind: str
    capability: int
    memory: int
    bandwidth: float
    cores: int
    units_per_core: int
    gigahertz: float
    cache_mib: int
    shared_kib: int  # on each core


_CARDS = {
    "a100": _Card("NVIDIA A100-SXM4-80GB", 8, 85_100_068_864, 2.039e12, 108, 64, 1.41, 40, 164),
    "h100": _Card("NVIDIA H100 80GB HBM3", 9, 84_942_979_072, 3.352e12, 132, 128, 1.98, 50, 228),
    "h200": _Card("NVIDIA H200", 9, 151_397_597_184, 4.8e12, 132, 128, 1.98, 50, 228),
}
KINDS = tuple(_CARDS)


@dataclass(frozen=True)
class Gpus:
    name: str
    chips: int
    card: _Card

    @property
    def machines(self) -> int:
        return max(1, self.chips // _IN_A_MACHINE)

    @property
    def memory(self) -> int:
        """The bytes that JAX may use on each card."""
        return int(self.card.memory * _share())

    @property
    def note(self) -> str:
        return (
            f"JAX may use {_share():.0%} of a card's {self.card.memory / 2**30:.0f} GiB. "
            f"{_SHARE_VARIABLES[0]} changes that, here and in training."
        )

    def require_compiler(self) -> None:
        names = (package.name for package in importlib.metadata.distributions())
        if not any(re.fullmatch(r"jax[-_]cuda\d+[-_]pjrt", name) for name in names):
            raise extras.missing("plan needs the GPU compiler, which runs on Linux", "cuda13")

    def environment(self, folder: str) -> dict[str, str]:
        """The variables for the compiler's process."""
        # Without this, JAX's CUDA plugin would query a real card for its versions.
        return {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

    def topology(self) -> dict[str, Any]:
        """The arguments of JAX's `get_topology_desc`."""
        in_each = min(self.chips, _IN_A_MACHINE)
        return {
            "platform": "cuda",
            "topology": f"1x{self.chips // in_each}x{in_each}",
            "target_config": _target_config(self.card),
        }


def find(kind: str, count: int) -> Gpus:
    if count < 1 or (count > _IN_A_MACHINE and count % _IN_A_MACHINE):
        raise Refused(
            f"{kind}-{count} is not a valid target. The number of GPUs must be 1 to "
            f"{_IN_A_MACHINE}, or fill whole machines of {_IN_A_MACHINE}."
        )
    return Gpus(f"{kind}-{count}", count, _CARDS[kind])


def _share() -> float:
    for name in _SHARE_VARIABLES:
        if text := os.environ.get(name):
            if not re.fullmatch(r"0?\.\d+|1(\.0*)?", text):
                raise Refused(f"{name} must be a share of the memory, such as 0.9, not {text!r}.")
            return float(text)
    return _DEFAULT_SHARE


def _target_config(card: _Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    device = {
        "device_memory_size": card.memory,
        "memory_bandwidth": int(card.bandwidth),
        "core_count": card.cores,
        "fpus_per_core": card.units_per_core,
        "clock_rate_ghz": card.gigahertz,
        "l2_cache_size": card.cache_mib * 2**20,
        "shared_memory_per_core": card.shared_kib * 1024,
        "shared_memory_per_block_optin": (card.shared_kib - 1) * 1024,
        "cuda_compute_capability": f"{{major: {card.capability}}}",
        # CUDA's limits, which are the same on all these cards.
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    fields = " ".join(f"{key}: {value}" for key, value in device.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.kind}" '
        f"dnn_version_info {{major: 9 minor: 12}} gpu_device_info {{{fields}}}"
    )
