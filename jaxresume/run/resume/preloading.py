"""Load the programs that a run's last launch used, while this launch is still tracing them.

JAX can look a program up in its cache only once it has traced and lowered it, and then waits for
it to be read and loaded. So each launch leaves a list of its large programs in the cache, and the
next one loads them on a thread. JAX gets one only if it asks for that very entry, with the same
options and devices.
"""

import base64
import contextlib
import contextvars
import hashlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
from jax._src import compilation_cache
from jax.extend.backend import get_backend
from jaxlib import xla_client
from jaxlib.version import __version__ as jaxlib_version

from jaxresume import background, hosts
from jaxresume.messages import log
from jaxresume.run.resume import compiled
from jaxresume.storage.files import Path

# A program that compiles faster than this also loads in a moment.
_LARGE_SECONDS = 1
_MOST_PROGRAMS = 4

# An executable and the seconds that its compilation took, or two times None.
_Loaded = tuple[xla_client.LoadedExecutable | None, int | None]

_load, _store = compilation_cache.get_executable_and_time, compilation_cache.put_executable_and_time
_is_listed = contextvars.ContextVar("is_listed", default=True)


class _Request(NamedTuple):
    """All that JAX says when it asks its cache for a program."""

    key: str
    options: str
    devices: list[int]


@contextlib.contextmanager
def for_run(directory: Path) -> Iterator[None]:
    """Inside `compiled.checked_cache`. It does nothing with no cache, or on many hosts."""
    is_active = compilation_cache.get_executable_and_time is not _load
    cache = None if is_active or hosts.count() > 1 else compiled.open_or_warn()
    if cache is None:
        yield
        return
    preloader = _Preloader(cache, _name_of_list(directory))
    compilation_cache.get_executable_and_time = preloader.load  # type: ignore[assignment]
    compilation_cache.put_executable_and_time = preloader.store  # type: ignore[assignment]
    try:
        yield
    finally:
        compilation_cache.get_executable_and_time = _load
        compilation_cache.put_executable_and_time = _store
        preloader.close()


@contextlib.contextmanager
def unlisted() -> Iterator[None]:
    """The programs that are compiled inside are of no use to a resume."""
    before = _is_listed.set(False)
    try:
        yield
    finally:
        _is_listed.reset(before)


class _Preloader:
    def __init__(self, cache: compiled.CheckedCache, name: str) -> None:
        self._cache, self._name, self._backend = cache, name, get_backend()
        self._listed = self._read_list()
        self._used: list[_Request] = []
        self._missed: dict[str, _Request] = {}
        self._coming: dict[str, tuple[_Request, Future[_Loaded]]] = {
            request.key: (request, Future()) for request in self._listed
        }
        self._lock = threading.Lock()
        work = list(self._coming.values())
        self._loading = background.start("preload", lambda: self._load_all(work))

    def load(
        self, key: str, options: Any, backend: xla_client.Client, devices: Any, *callbacks: Any
    ) -> _Loaded:
        """In the place of JAX's `get_executable_and_time`."""
        if backend is not self._backend or any(callbacks) or not _is_listed.get():
            return _load(key, options, backend, devices, *callbacks)
        text = base64.b64encode(options.SerializeAsString()).decode()
        request = _Request(key, text, [device.id for device in devices])
        expected, future = self._coming.pop(key, (None, None))
        is_begun = future is not None and not future.cancel()
        loaded = future.result() if future and is_begun and expected == request else (None, None)
        if loaded[0] is None:
            loaded = _load(key, options, backend, devices)
        if loaded[1] is None:
            self._missed[key] = request
        else:
            self._note(request, loaded[1])
        return loaded

    def store(self, key: str, name: str, executable: Any, backend: Any, seconds: int) -> None:
        """In the place of JAX's `put_executable_and_time`."""
        _store(key, name, executable, backend, seconds)
        if request := self._missed.pop(key, None):
            self._note(request, seconds)

    def close(self) -> None:
        self._drop_the_rest()
        self._loading.result()  # Python must not exit while a thread is in XLA.

    def _load_all(self, work: list[tuple[_Request, Future[_Loaded]]]) -> None:
        while work:
            request, future = work.pop(0)
            if future.set_running_or_notify_cancel():
                future.set_result(self._preload(request))

    def _preload(self, request: _Request) -> _Loaded:
        try:
            by_id = {device.id: device for device in self._backend.devices()}
            devices = xla_client.DeviceList(tuple(by_id[number] for number in request.devices))
            options = xla_client.CompileOptions.ParseFromString(base64.b64decode(request.options))
            return _load(request.key, options, self._backend, devices)
        except Exception as error:
            # If JAX asks for this program, it meets the failure itself, and warns of it.
            log.debug(f"{request.key} could not be loaded ahead: {error}")
            return None, None

    def _note(self, request: _Request, seconds: int) -> None:
        with self._lock:
            is_full = len(self._used) == _MOST_PROGRAMS
            if seconds < _LARGE_SECONDS or is_full or request in self._used:
                return
            self._used.append(request)
            if request not in self._listed:
                self._drop_the_rest()  # They belong to other code, and take the device's memory.
            if not _begins_with(self._listed, self._used):
                self._listed = list(self._used)
                self._write_list()

    def _read_list(self) -> list[_Request]:
        try:
            return [_Request(*fields) for fields in json.loads(self._cache.get(self._name) or "[]")]
        except OSError as error:
            log.debug(f"No program is loaded ahead, since their list cannot be read: {error}")
            return []

    def _write_list(self) -> None:
        try:
            self._cache.replace(self._name, json.dumps(self._listed).encode())
        except OSError as error:  # A cache may be read-only. JAX would drop what it has loaded.
            log.debug(f"The list of programs to load ahead cannot be written: {error}")

    def _drop_the_rest(self) -> None:
        coming, self._coming = self._coming, {}
        for _, future in list(coming.values()):  # Another thread may still take one out.
            future.cancel()


def _begins_with(whole: Sequence[_Request], start: Sequence[_Request]) -> bool:
    return whole[: len(start)] == start


def _name_of_list(directory: Path) -> str:
    """It differs with the compiler and the devices, so that no code for others is ever loaded."""
    setting = (
        os.fspath(directory),
        jaxlib_version,
        get_backend().platform_version,
        [device.device_kind for device in jax.devices()],
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
    )
    return f"jaxresume_programs-{hashlib.sha256(json.dumps(setting).encode()).hexdigest()}"
