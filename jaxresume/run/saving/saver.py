"""One save at a time, in the background."""

import threading
import time
from collections.abc import Callable

from jaxresume.checkpoint import orbax_io, page_cache
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.checkpoint.meetings import FailedElsewhere
from jaxresume.checkpoint.write import Write
from jaxresume.messages import log
from jaxresume.run.saving.frozen import FrozenLeaves, FrozenPart
from jaxresume.run.saving.triggers import Triggers
from jaxresume.run.writer import NullWriter, RunWriter
from jaxresume.storage.documents import Document

Describe = Callable[[], RunFacts]

# The longest that a background save waits for the loop to dispatch its next step.
_START_DELAY_SECONDS = 0.05


class Saver:
    def __init__(
        self, folder: Folder, writer: RunWriter | NullWriter, step: int, frozen: FrozenLeaves | None
    ) -> None:
        self._folder, self._writer, self.frozen = folder, writer, frozen
        self._thread: threading.Thread | None = None
        self._spare: Tree = None
        self._is_first_save, self._has_warned = True, False
        self._free_to_start = threading.Event()
        self.begun = self.committed = step
        self.begun_at = time.monotonic()
        self.failure: Exception | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def warn_if_unprotected(self, triggers: Triggers) -> None:
        if not self._has_warned and triggers.unprotected(time.monotonic() - self.begun_at):
            self._has_warned = True
            log.warning("Nothing has been saved for ten minutes. Set checkpoint.every (every=).")

    def let_start(self) -> None:
        """Let the background save begin. Call it after the next step has been dispatched."""
        # Orbax holds the GIL while it starts, which costs least while the device is busy.
        if not self._free_to_start.is_set():
            self._free_to_start.set()

    def wait(self, timeout: float | None = None) -> None:
        self.let_start()
        if self._thread:
            self._thread.join(timeout)

    def check_frozen(self, state: Tree) -> FrozenPart | None:
        """Check the frozen leaves. This may start to save their copy: wait before `begin`."""
        if self.frozen is None:
            return None
        part, finish_copy = self.frozen.check(state)
        self._writer.note_frozen_copy(part.reference.digest)
        if finish_copy:
            self._in_background(finish_copy)
        return part

    def begin(
        self,
        step: int,
        state: Tree,
        position: Document,
        describe: Describe,
        since: float,
        frozen: FrozenPart | None,
    ) -> None:
        """Start a save. `since` is when the loop paused; `describe` is called in the background."""
        draft, spare, self._spare = self._folder.draft(step), self._spare, None
        write = Write(draft, step, position, lambda: self._writer.begin_save(step))
        write.begin(frozen.taken_from(state) if frozen else state, spare)
        self.begun, self.begun_at = step, time.monotonic()
        pause = self.begun_at - since

        def checked_manifest() -> Manifest:
            own = write.checked_manifest(
                describe(), read_back="sample" if self._is_first_save else "nothing"
            )
            return frozen.added_to(own) if frozen else own

        def finish() -> None:
            with page_cache.reusing(orbax_io.own_store(self._folder.of(self.committed))):
                write.wait()
            self._spare = write.spare
            self._writer.commit(checked_manifest, pause, self.begun_at)
            self.committed, self._is_first_save = self.begun, False
            self._writer.prune()

        self._in_background(finish)

    def _in_background(self, work: Callable[[], None]) -> None:
        self._free_to_start.clear()
        self._thread = threading.Thread(
            target=self._do,
            args=(work,),
            name="jaxresume-save",
            daemon=True,  # It waits for the other hosts, which may never come.
        )
        self._thread.start()

    def _do(self, work: Callable[[], None]) -> None:
        self._free_to_start.wait(_START_DELAY_SECONDS)
        try:
            work()
        except FailedElsewhere:
            pass  # Nothing was written, and the host that is at fault ends the run with its error.
        except Exception as error:
            try:
                self._writer.discard_draft()
            finally:
                self.failure = error
