"""The versions and devices that a run's arithmetic depends on."""

import contextlib
import importlib.metadata
import os
import platform
import re
from typing import Any

import jax

from jaxresume.messages import log
from jaxresume.run import drift
from jaxresume.run.drift import Change, Settings

_PACKAGES = ("jaxresume", "jax", "jaxlib", "libtpu", "numpy", "flax", "optax")
# These decide which bytes a transform makes of a record.
_HOST = ("processor", "numpy")


def describe(mesh: Any, settings: Settings) -> dict[str, Any]:
    device = mesh.devices.flat[0]
    found: dict[str, Any] = {
        "device": device.device_kind,
        "devices": mesh.size,
        "hosts": jax.process_count(),
        "mesh": dict(mesh.shape),
        "processor": _processor(),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "matmul precision": jax.config.values["jax_default_matmul_precision"],
    }
    if settings.deterministic is False:
        found["deterministic"] = False
    if device.platform == "cpu":
        # XLA divides a sum among as many threads as it has cores.
        affinity = getattr(os, "sched_getaffinity", None)
        found["cores"] = len(affinity(0)) if affinity else os.cpu_count()
    for package in (*_PACKAGES, "orbax-checkpoint", "grain"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def changes(before: dict[str, Any], now: dict[str, Any], settings: Settings) -> list[Change]:
    """Those that may change the rounding."""
    harmless = ("devices", "hosts", "mesh") if settings.same_on_any_device_count else ()
    return [change for change in drift.changes(before, now) if change.key not in harmless]


def repeats(environment: dict[str, Any]) -> bool:
    """Whether a step that is run again is meant to give the same bits."""
    return bool(environment.get("deterministic", True))


def warn_of_a_gpu_step(mesh: Any, settings: Settings) -> None:
    own_step = settings.deterministic is None and mesh.devices.flat[0].platform == "gpu"
    if settings.deterministic is False:
        log.info("deterministic mode is off: a resume keeps the order, but not the bits")
    elif own_step and "deterministic_ops" not in os.environ.get("XLA_FLAGS", ""):
        log.warning(
            "On a GPU, your step gives the same bits after a resume only in deterministic "
            "mode. Set XLA_FLAGS=--xla_gpu_deterministic_ops=true, or =false to do without."
        )


def same_host_platform(before: dict[str, Any], now: dict[str, Any]) -> bool:
    return all(before.get(key) == now.get(key) for key in _HOST)


def _processor() -> str:
    with contextlib.suppress(FileNotFoundError), open("/proc/cpuinfo") as info:
        if model := re.search(r"model name\s*: (.*)", info.read(4096)):
            return model[1]
    return platform.machine()
