"""Keeps a CPU step's temporary memory between steps.

XLA allocates that memory as one block in each step. glibc gets a large block from the kernel with
mmap, and gives it back when it is freed. So the kernel faults in and zeroes every page in every
step, which takes up to a quarter of a language model's step. glibc's settings apply to the whole
process, so only the `train` command changes them.
"""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import mmap
import os
import platform
import threading
from collections.abc import Iterator

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8

_PIECE_BYTES = 2**24

_keeps_freed_memory = False


def keep_freed_memory() -> None:
    """Tell glibc not to give freed memory back to the kernel. Call it before any thread starts.

    It does nothing if JAX may use an accelerator, or if the user has configured malloc.
    """
    global _keeps_freed_memory
    if platform.libc_ver()[0] != "glibc" or _is_tuned_by_user() or _may_use_accelerator():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)  # Only the first arena can hold a block of more than 64 MiB.
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
    _keeps_freed_memory = True


@contextlib.contextmanager
def touching_ahead(state_bytes: int) -> Iterator[None]:
    """While the block runs, fault in the memory that a state of this size and its step will use.

    A background thread does the work, and stops when the block ends. Without it, the restore and
    the first step spend half of their time on page faults. It does nothing unless
    `keep_freed_memory` has taken effect.
    """
    # During a save, a run holds two copies of its state, so that much is touched. More is
    # reserved, because a step needs one contiguous block that may be larger.
    wanted, room = 2 * state_bytes, 3 * state_bytes
    if not _keeps_freed_memory or wanted < _PIECE_BYTES or room > _memory_bytes() // 2:
        yield
        return
    libc, done = ctypes.CDLL(None), threading.Event()
    libc.malloc.restype = ctypes.c_void_p
    start = libc.malloc(ctypes.c_size_t(room)) or 0

    def touch() -> None:
        page = start + -start % mmap.PAGESIZE
        libc.madvise(
            ctypes.c_void_p(page), ctypes.c_size_t(start + room - page), mmap.MADV_HUGEPAGE
        )
        for at in range(0, wanted, _PIECE_BYTES):
            if not done.is_set():
                ctypes.memset(start + at, 0, min(_PIECE_BYTES, wanted - at))

    thread = threading.Thread(target=touch, name="jaxresume-touch")
    if start:
        thread.start()
    try:
        yield
    finally:
        if start:
            done.set()
            thread.join()
            libc.free(ctypes.c_void_p(start))


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _is_tuned_by_user() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return "glibc.malloc" in tunables or any(name.startswith("MALLOC_") for name in os.environ)


def _may_use_accelerator() -> bool:
    # JAX is not asked, because that would start its threads.
    if chosen := os.environ.get("JAX_PLATFORMS"):
        return chosen != "cpu"
    packages = map(importlib.util.find_spec, ("jax_plugins", "libtpu"))
    return any(packages) or bool(importlib.metadata.entry_points(group="jax_plugins"))
