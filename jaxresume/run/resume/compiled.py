"""JAX's persistent compilation cache, made safe to resume from.

An entry is code that will be run. JAX writes it in place and with no checksum, so a damaged one
crashes every relaunch, or computes other numbers.
"""

import contextlib
import hashlib
import os
import struct
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import compilation_cache

from jaxresume import hosts
from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.run.resume import bucket_cache
from jaxresume.storage import files

# The header of a frame that zstd skips. zlib ignores what follows its stream too, so programs
# that share the cache and do not use jaxresume still read an entry that ends in a seal.
_SEAL_HEADER = struct.pack("<II", 0x184D2A50, hashlib.sha256().digest_size)
_SEAL_BYTES = len(_SEAL_HEADER) + hashlib.sha256().digest_size
_XLA_CACHES = "jax_persistent_cache_enable_xla_caches"
_XLA_CACHES_BY_DEFAULT = "xla_gpu_per_fusion_autotune_cache_dir"

_open_unchecked = compilation_cache.get_file_cache


class _CheckedCache:
    """Seals each entry with its digest, and gives back only entries whose seal holds."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._path = cache, cache._path
        self._met_unsealed = False

    def put(self, key: str, value: bytes) -> None:
        self._cache.put(key, value + _seal(key, value))

    def get(self, key: str) -> bytes | None:
        stored: bytes | None = self._cache.get(key)
        if stored is None:
            return None
        value, seal = stored[:-_SEAL_BYTES], stored[-_SEAL_BYTES:]
        if seal == _seal(key, value):
            return value
        if seal.startswith(_SEAL_HEADER):
            log.info(
                f"compiling {key.rpartition('-')[0]} again: its entry in the compilation cache "
                f"{self._path} is damaged"
            )
        elif not self._met_unsealed:
            self._met_unsealed = True
            log.info(
                f"replacing entries without a checksum in the compilation cache {self._path}, as "
                "earlier releases and other programs write them"
            )
        # JAX never writes over an entry. If this fails, it warns, and compiles all the same.
        (self._path / f"{key}-cache").unlink(missing_ok=True)
        return None


def _seal(key: str, value: bytes) -> bytes:
    # JAX compresses with whichever library is installed, and cannot read the other's entries.
    codec = compilation_cache.compress_executable(b"")[:1]
    digest = hashlib.sha256(codec + key.encode())
    digest.update(value)
    return _SEAL_HEADER + digest.digest()


def _open_checked(path: str) -> Any:
    opened = bucket_cache.open_if_needed(path) or _open_unchecked(path)
    return opened and (_CheckedCache(opened[0]), opened[1])


@contextlib.contextmanager
def checked_cache() -> Iterator[None]:
    """Inside, no entry of the compilation cache is used unchecked, wherever that cache is."""
    with contextlib.ExitStack() as undo:
        undo.callback(compilation_cache.reset_cache)
        undo.callback(
            setattr, compilation_cache, "get_file_cache", compilation_cache.get_file_cache
        )
        compilation_cache.get_file_cache = _open_checked
        if jax.config.values[_XLA_CACHES] == _XLA_CACHES_BY_DEFAULT:
            # That one holds kernels that were chosen by timing them. JAX 0.10 looks them up in
            # deterministic mode too.
            undo.callback(jax.config.update, _XLA_CACHES, _XLA_CACHES_BY_DEFAULT)
            jax.config.update(_XLA_CACHES, "none")
        compilation_cache.reset_cache()  # JAX opens its cache once, at its first compilation.
        yield


def use_one_cache_or_none() -> None:
    """Switch the cache off unless every host sees the same one. All hosts call this together.

    Only host 0 writes entries. If it alone found them, it would skip a compilation that the others
    go through, and on GPUs they would wait for its share of the autotuning.
    """
    if hosts.count() == 1:
        return
    folder = jax.config.values["jax_compilation_cache_dir"]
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
