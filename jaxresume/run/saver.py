"""One save at a time, in the background."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxresume import hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.write import Write
from jaxresume.data.cursor import Cursor
from jaxresume.errors import Refused
from jaxresume.run.owner import Owner

Describe = Callable[[], dict[str, Any]]


class Saver:
    def __init__(self, folder: Folder, owner: Owner | None, step: int, state: Tree) -> None:
        self._folder, self._owner = folder, owner
        self._thread: threading.Thread | None = None
        self._remember(state)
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
        hosts.together(lambda: self._require_advanced(state))
        self._remember(state)

        def prepare() -> None:
            if self._owner:
                self._owner.begin_save(step)

        write = Write(self._folder.draft(step), step, state, cursor.to_state(), prepare)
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

    def _remember(self, state: Tree) -> None:
        """Weakly, so that no second copy of the state stays alive."""
        self._as_last_saved = {name: _weakly(leaf) for name, leaf in leaves.named(state).items()}

    def _require_advanced(self, state: Tree) -> None:
        now = leaves.named(state)
        if now.keys() != self._as_last_saved.keys():
            raise Refused(
                "The state's structure has changed since the run began, at "
                f"{min(now.keys() ^ self._as_last_saved.keys())}, so no resume could restore it. "
                "Give it all of its leaves from the start."
            )
        if all(self._as_last_saved[name]() is leaf for name, leaf in now.items()):
            raise Refused(
                "No leaf of run.state has been replaced since the last save, so this checkpoint "
                "would hold old weights. Assign each step's result: run.state = ..."
            )
        for name, leaf in now.items():
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise Refused(f"{name} in run.state was donated, and never replaced by its result.")


def _weakly(leaf: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(leaf)
    except TypeError:  # a number
        return lambda: leaf
