"""An object that grows at its end. A bucket cannot append, so it is written anew as a whole."""

import threading
import time

from jaxresume.storage.service import Conflict, Service
from jaxresume.storage.store import Generation

EVERY_SECONDS = 3.0
# Cloud Storage takes about one write a second to one object.
GAP_SECONDS = 1.0


class GrowingObject:
    def __init__(self, service: Service, url: str) -> None:
        self._service, self._url = service, url
        self._pieces: list[bytes] = []  # Appending is atomic, so `add` takes no lock.
        self._uploaded = 0
        self._generation: Generation = 0
        self._not_before = 0.0
        self._failure: Exception | None = None
        self._uploading = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="jaxresume-upload", daemon=True)
        self._thread.start()

    def add(self, content: bytes) -> None:
        if self._failure:
            raise self._failure
        self._pieces.append(content)

    def sync(self) -> None:
        needed = len(self._pieces)
        with self._uploading:
            if self._failure:
                raise self._failure
            if self._uploaded >= needed:
                return
            time.sleep(max(0.0, self._not_before - time.monotonic()))
            pieces = self._pieces[:]
            try:
                self._upload(b"".join(pieces))
            except Exception as error:
                self._failure = error
                raise
            self._uploaded, self._not_before = len(pieces), time.monotonic() + GAP_SECONDS

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.sync()

    def _upload(self, content: bytes) -> None:
        """Write conditionally, so that a request that arrives late cannot undo a newer one."""
        while True:
            try:
                self._generation = self._service.write(self._url, content, self._generation)
            except Conflict:
                found = self._service.find(self._url)
                there = self._service.read(self._url, found.generation) if found else None
                if not (found and there and content.startswith(there)):
                    raise
                self._generation = found.generation  # It was ours, and the reply was lost.
                if there != content:
                    continue
            return

    def _keep_up(self) -> None:
        while not self._closed.wait(EVERY_SECONDS):
            try:
                self.sync()
            except Exception:
                return  # The next `add`, `sync` or `close` raises it.
