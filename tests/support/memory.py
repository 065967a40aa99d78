"""Compiled code and garbage pile up in a worker: over all the tests, to more than 12 GB."""

import ctypes
import gc
import sys

import psutil

_GROWTH_BYTES = 2**30


class Sweeper:
    """Frees what it can, each time that this process has grown by a gigabyte."""

    def __init__(self):
        self._swept_to = _resident_bytes()

    def sweep_if_grown(self):
        if _resident_bytes() < self._swept_to + _GROWTH_BYTES:
            return
        if jax := sys.modules.get("jax"):
            jax.clear_caches()
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
            trim(0)
        self._swept_to = _resident_bytes()


def _resident_bytes():
    return psutil.Process().memory_info().rss
