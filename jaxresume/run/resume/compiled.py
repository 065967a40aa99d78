"""JAX's persistent compilation cache, made safe to resume from.

An entry is code that will be run. JAX writes it in place and with no checksum, so a damaged one
crashes every relaunch, or computes other numbers.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import platform
import struct
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import compilation_cache
from jax.extend.backend import get_backend
from jaxlib import xla_client

from jaxresume import hosts
from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.storage import files, program_cache
from jaxresume.storage.program_cache import ProgramCache

# The header of a frame that zstd skips. zlib ignores what follows its stream too, so programs
# that share the cache and do not use jaxresume still read an entry that ends in such frames.
_SEAL_HEADER = struct.pack("<II", 0x184D2A50, hashlib.sha256().digest_size)
_SEAL_BYTES = len(_SEAL_HEADER) + hashlib.sha256().digest_size
_XLA_CACHES = "jax_persistent_cache_enable_xla_caches"
_XLA_CACHES_BY_DEFAULT = "xla_gpu_per_fusion_autotune_cache_dir"
_FOLDER = "jax_compilation_cache_dir"
_SHORTEST = "jax_persistent_cache_min_compile_time_secs"
_SHORTEST_BY_DEFAULT = 1.0
# The lines of /proc/cpuinfo that say which instructions a processor has, on x86 and on Arm.
_ABOUT_THE_PROCESSOR = ("model name", "flags", "Features", "CPU implementer", "CPU part")

_open_unchecked, _get_unchecked = compilation_cache.get_file_cache, compilation_cache._get_cache


class CheckedCache:
    """Appends a checksum, the seal, to each entry. Returns only entries whose seal is correct."""

    def __init__(self, cache: Any, device_type: str) -> None:
        self._cache, self._place = cache, _place()
        # XLA runs code that was compiled for another processor, and only logs a warning.
        self._made_for = _SEAL_HEADER + _processor() if device_type == "cpu" else b""
        self._met_unsealed = False

    def put(self, key: str, value: bytes) -> None:
        value += self._made_for
        self._cache.put(key, value + _seal(key, value))

    def replace(self, key: str, value: bytes) -> None:
        self._delete(key)
        self.put(key, value)

    def get(self, key: str) -> bytes | None:
        stored: bytes | None = self._cache.get(key)
        if stored is None:
            return None
        value, seal = stored[:-_SEAL_BYTES], stored[-_SEAL_BYTES:]
        if seal != _seal(key, value):
            self._tell_of_a_bad_entry(key, seal)
        elif value.endswith(self._made_for):
            return value.removesuffix(self._made_for)
        self._delete(key)
        return None

    def _tell_of_a_bad_entry(self, key: str, seal: bytes) -> None:
        if seal.startswith(_SEAL_HEADER):
            log.info(
                f"compiling {key.rpartition('-')[0]} again: its entry in the compilation cache "
                f"{self._place} is damaged"
            )
        elif not self._met_unsealed:
            self._met_unsealed = True
            log.info(
                f"replacing entries without a checksum in the compilation cache {self._place}, as "
                "earlier releases and other programs write them"
            )

    def _delete(self, key: str) -> None:
        """Delete an entry from JAX's own cache, which never overwrites one."""
        if not isinstance(self._cache, ProgramCache):
            # If this fails, JAX warns, and compiles all the same.
            (self._cache._path / f"{key}-cache").unlink(missing_ok=True)


def _seal(key: str, value: bytes) -> bytes:
    # JAX compresses with whichever library is installed, and cannot read the other's entries.
    codec = compilation_cache.compress_executable(b"")[:1]
    digest = hashlib.sha256(codec + key.encode())
    digest.update(value)
    return _SEAL_HEADER + digest.digest()


def _processor() -> bytes:
    """A digest of the processor's model and its instructions."""
    about = [platform.machine()]
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        first_core = itertools.takewhile(str.strip, info)
        about += [line for line in first_core if line.startswith(_ABOUT_THE_PROCESSOR)]
    return hashlib.sha256("".join(about).encode()).digest()


def _open(place: str) -> Any:
    if not program_cache.is_for(os.fspath(place)):
        return _open_unchecked(place)
    limit = jax.config.values["jax_compilation_cache_max_size"]
    return ProgramCache(os.fspath(place), None if limit == -1 else limit), place


_checked = functools.lru_cache(maxsize=2)(CheckedCache)


def entries_for(backend: xla_client.Client) -> CheckedCache | None:
    """The cache that JAX has been given, or None if it is off."""
    cache = _get_unchecked(backend)
    return None if cache is None else _checked(cache, backend.platform)


def open_or_warn() -> CheckedCache | None:
    """Open the cache before JAX does. It is tried only once, so after a failure it is off."""
    backend = get_backend()
    try:
        return entries_for(backend)
    except (OSError, RuntimeError) as error:
        log.warning(f"Going on without the compilation cache {_place()}: {error}")
        return None


def is_checked() -> bool:
    """Whether the caller is inside `checked_cache`."""
    return compilation_cache._get_cache is entries_for


def _place() -> str:
    return os.fspath(jax.config.values[_FOLDER] or "")


@contextlib.contextmanager
def checked_cache() -> Iterator[None]:
    """Inside, no entry of the compilation cache is used unchecked, wherever that cache is."""
    if is_checked():
        opened = compilation_cache._cache
        # A task's own code may have moved the cache. If not, a thread may be loading from it.
        if opened is None or os.path.normpath(opened._path) != os.path.normpath(_place()):
            compilation_cache.reset_cache()
        yield
        return
    with contextlib.ExitStack() as undo:
        undo.callback(compilation_cache.reset_cache)
        if program_cache.is_nowhere(_place()):  # JAX would fail at every compilation.
            log.warning(
                f"Going on without the compilation cache {_place()}. Give it a local folder, or "
                "a place in Cloud Storage or S3."
            )
            undo.callback(jax.config.update, _FOLDER, _place())
            jax.config.update(_FOLDER, None)
        for name, ours in (("get_file_cache", _open), ("_get_cache", entries_for)):
            undo.callback(setattr, compilation_cache, name, getattr(compilation_cache, name))
            setattr(compilation_cache, name, ours)
        undo.callback(jax.config.update, _SHORTEST, jax.config.values[_SHORTEST])
        if jax.config.values[_XLA_CACHES] == _XLA_CACHES_BY_DEFAULT:
            # That one holds kernels that were chosen by timing them. JAX 0.10 looks them up in
            # deterministic mode too.
            undo.callback(jax.config.update, _XLA_CACHES, _XLA_CACHES_BY_DEFAULT)
            jax.config.update(_XLA_CACHES, "none")
        compilation_cache.reset_cache()  # JAX opens its cache once, at its first compilation.
        yield


def keep_small_programs() -> None:
    """Cache small programs too until `checked_cache` ends, unless the user has set a threshold.

    A start needs dozens of them. On many hosts, call `use_one_cache_or_none` first.
    """
    is_chosen = _SHORTEST.upper() in os.environ
    if not is_chosen and jax.config.values[_SHORTEST] == _SHORTEST_BY_DEFAULT:
        jax.config.update(_SHORTEST, 0.0)


def use_one_cache_or_none() -> None:
    """Switch the cache off unless every host sees the same one. All hosts call this together.

    Only host 0 writes entries. If it alone found them, it would skip a compilation that the others
    go through, and on GPUs they would wait for its share of the autotuning.
    """
    if hosts.count() == 1:
        return
    folder = jax.config.values[_FOLDER]
    folder = folder if jax.config.values["jax_enable_compilation_cache"] else None
    folders = hosts.gather("the cache folder", folder and os.fspath(folder))
    # On a CPU each host has keys of its own, so only host 0 ever finds an entry. With JAX 0.12, a
    # step that it has loaded then deadlocks with the one that the others have compiled.
    can_share = jax.default_backend() != "cpu"
    if not any(folders) or (can_share and all(folders) and is_shared(str(folder))):
        return
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    if can_share:
        log.info(
            "compiled steps are not cached, because the hosts do not share a cache folder; "
            "to share one, set JAX_COMPILATION_CACHE_DIR"
        )


def is_shared(folder: str) -> bool:
    """Whether every host sees, in its `folder`, what host 0 writes into its own."""
    name = hosts.on_first("name the cache's probe", lambda: f"jaxresume-probe-{uuid.uuid4().hex}")
    probe = files.Path(folder) / name
    # A cache that cannot be written or read is not shared, and the caller says so.
    with contextlib.suppress(Error):
        if hosts.is_first():
            files.make_folder(probe.parent, parents=True)
            files.write(probe, b"")
    hosts.gather("the probe is written", None)  # The others look only once it is written.
    seen = False
    with contextlib.suppress(Error):
        seen = files.read(probe) is not None
    everywhere = all(hosts.gather("who sees the probe", seen))
    with contextlib.suppress(Error):
        if hosts.is_first():
            files.remove(probe)
    return everywhere
