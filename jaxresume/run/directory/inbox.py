"""Requests to save or to stop, as files in the folder of the attempt that they are meant for.

After a spike recovery, the next attempt of the same process takes the requests over. No other
attempt reads them, so a request that comes too late never reaches a later launch.
"""

import collections
import threading
import time
import uuid
from typing import Literal

from jaxresume.errors import Error, Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage import documents, files, lock
from jaxresume.storage.files import Path

Action = Literal["save", "stop"]

_CLOSE_SECONDS = 0.2
_SUFFIX = ".json"
_LISTENER = "listener"


def poll_seconds(directory: RunDirectory) -> float:
    return files.store_for(directory.path).poll_seconds


def send(directory: RunDirectory, attempt: int, action: Action) -> str:
    """Write a request and return its name. The save that answers it lists that name."""
    name = uuid.uuid4().hex
    request = {"action": action, "time": time.time()}
    documents.write(directory.requests(attempt) / f"{name}{_SUFFIX}", request)
    return name


def is_open(directory: RunDirectory, attempt: int) -> bool:
    """Whether this attempt is alive.

    The run's lock is not enough to tell. After a kill, the next launch holds that lock while it
    restores, and during that time the dead attempt is still the latest one.
    """
    folder = directory.requests(attempt)
    if not lock.is_lease(directory.path):
        return lock.holder(folder) is not None
    listener, holder = documents.read(folder / _LISTENER), lock.holder(directory.path)
    is_held = holder is not None and listener == {"holder": holder}
    return is_held and not has_gone_back(directory, attempt)


def has_gone_back(directory: RunDirectory, attempt: int) -> bool:
    """Whether the attempt ended for a spike recovery. Its process keeps the lock and goes on."""
    return (directory.ending(attempt) or {}).get("outcome") == "recovering"


class Inbox:
    """An attempt's requests. A thread on host 0 polls them, so the loop never waits for storage."""

    def __init__(self, directory: RunDirectory, attempt: int) -> None:
        self._directory, self._folder = directory, directory.requests(attempt)
        self._lock: lock.Lock | None = None
        self._earlier: Inbox | None = None
        self._seen: set[str] = set()
        self._saves: collections.deque[str] = collections.deque()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="jaxresume-inbox", daemon=True)
        self.wants_stop = False

    @property
    def wants_save(self) -> bool:
        return bool(self._saves)

    def take_saves(self) -> list[str]:
        """The requests that a save which begins now will answer."""
        return [self._saves.popleft() for _ in range(len(self._saves))]

    def open(self) -> None:
        files.make_folder(self._folder, parents=True)
        if lock.is_lease(self._directory.path):
            documents.write(self._folder / _LISTENER, {"holder": lock.holder(self._directory.path)})
        else:
            self._lock = lock.Lock(self._folder)
        self._thread.start()

    def take_over(self, earlier: "Inbox") -> None:
        """At the next poll, adopt the requests that the previous attempt did not answer."""
        self._earlier = earlier

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)  # Storage that hangs must not hold up an exit.
        if self._lock:
            self._lock.release()

    def _listen(self) -> None:
        failing = False
        while not self._closed.wait(poll_seconds(self._directory)):
            try:
                self._collect()
            except Error as error:
                if not failing:
                    log.warning(
                        "Requests from `jaxresume save` and `stop` cannot be read for now. "
                        f"Training goes on. {error}"
                    )
                failing = True
            else:
                failing = False

    def _collect(self) -> None:
        if earlier := self._earlier:
            earlier._collect()
            self._saves.extend(earlier.take_saves())
            self.wants_stop, self._earlier = self.wants_stop or earlier.wants_stop, None
        for file in files.names(self._folder):
            if file.endswith(_SUFFIX) and file not in self._seen:
                self._accept(self._folder / file)
                self._seen.add(file)

    def _accept(self, path: Path) -> None:
        try:
            request = documents.read(path)
        except Refused as error:
            log.warning(f"A request is ignored: {error}")
            return
        match request:
            case {"action": "stop"}:
                self.wants_stop = True
            case {"action": "save"}:
                self._saves.append(path.name.removesuffix(_SUFFIX))
            case dict():
                log.warning(f"A request is ignored: the action in {path} is not save or stop.")
