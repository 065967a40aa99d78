"""One save at a time, in the background."""

import threading
import time
from collections.abc import Callable
from typing import Any

from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.write import Write
from jaxresume.data.cursor import Cursor
from jaxresume.run.owner import Owner

Describe = Callable[[], dict[str, Any]]


class Saver:
    def __init__(self, folder: Folder, owner: Owner | None, step: int) -> None:
        self._folder, self._owner = folder, owner
        self._thread: threading.Thread | None = None
        self._spare: Tree = None
        self.begun = self.committed = step
        self.begun_at = time.monotonic()
        self.failure: Exception | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> None:
        if self._thread:
            self._thread.join(timeout)

    def begin(
        self, step: int, state: Tree, cursor: Cursor, describe: Describe, since: float
    ) -> None:
        """`since` is when the loop paused for this; `describe` is called in the background."""

        def prepare() -> None:
            if self._owner:
                self._owner.begin_save(step)

        draft, spare, self._spare = self._folder.draft(step), self._spare, None
        write = Write(draft, step, state, cursor.to_state(), prepare, spare)
        self.begun, self.begun_at = step, time.monotonic()
        self._thread = threading.Thread(
            target=self._finish,
            args=(write, describe, self.begun_at - since),
            name="jaxresume-save",
            daemon=True,  # It waits for the other hosts, which may never come.
        )
        self._thread.start()

    def _finish(self, write: Write, describe: Describe, pause: float) -> None:
        try:
            write.wait()
            self._spare = write.spare
            if self._owner:
                self._owner.commit(write.manifest(describe()), pause, self.begun_at)
            self.committed = self.begun
            if self._owner:
                self._owner.prune()
        except Exception as error:
            try:
                if self._owner:
                    self._owner.discard_draft()
            finally:
                self.failure = error
