"""Keeps a CPU step's temporary memory between steps.

XLA allocates that memory as one block for each step. glibc maps a large block anew and unmaps it at
the end, so the kernel faults in and zeroes every page at every step. That is up to a quarter of a
language model's step. This changes the whole process, so only the `train` command does it.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Call it before any thread starts. It does nothing if an accelerator may be used."""
    if platform.libc_ver()[0] != "glibc" or _is_tuned_by_user() or _may_use_accelerator():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)  # Only the first arena can hold a block of more than 64 MiB.
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)


def _is_tuned_by_user() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return "glibc.malloc" in tunables or any(name.startswith("MALLOC_") for name in os.environ)


def _may_use_accelerator() -> bool:
    """Asking JAX would start its threads."""
    if chosen := os.environ.get("JAX_PLATFORMS"):
        return chosen != "cpu"
    packages = map(importlib.util.find_spec, ("jax_plugins", "libtpu"))
    return any(packages) or bool(importlib.metadata.entry_points(group="jax_plugins"))
