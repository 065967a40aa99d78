"""All that changes a run's directory. Only host 0, which holds its lock, has a `RunWriter`."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from jaxresume import messages
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.checkpoint.retention import Retention
from jaxresume.errors import SaveFailed
from jaxresume.messages import log
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import Attempt, Outcome, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.inbox import Inbox
from jaxresume.run.directory.rows import Evaluation, Row
from jaxresume.run.resume.replay import Replay
from jaxresume.run.saving.costs import SaveTimes
from jaxresume.run.saving.kept import KeptCheckpoints
from jaxresume.storage import files
from jaxresume.storage.lock import Lock

# When Orbax reports a failed write, other writes may still run, and create the draft again.
_STRAGGLERS_SECONDS = 0.5


class RunWriter:
    def __init__(
        self,
        directory: RunDirectory,
        lock: Lock,
        attempt: Attempt,
        retention: Retention,
        replay: Replay,
    ) -> None:
        self._directory, self._folder = directory, directory.checkpoints
        self._lock, self._attempt, self._retention = lock, attempt, retention
        self._replay, self._kept = replay, KeptCheckpoints(attempt, retention)
        self._history = journal.JournalWriter(directory.history(attempt.number))
        self._saves = journal.JournalWriter(directory.saves(attempt.number))
        self.inbox = Inbox(directory, attempt.number)
        self._answering: list[str] = []
        self._frozen_copies: set[str] = set()  # by digest
        self._recorded = self._ended = False
        self.last_save: SaveTimes | None = None

    def begin(self, damaged: Mapping[int, str], step_bytes: int, frozen_bytes: int) -> None:
        """The attempt's first writes. `frozen_bytes` is the size of a copy that it has to write."""
        self._lock.sign()
        self._directory.create()
        self._folder.clear_leftovers()
        self._directory.frozen.clear_leftovers()
        self._try_storage(step_bytes, frozen_bytes)
        for step, what in damaged.items():
            place = self._folder.set_aside(step, self._directory.damaged)
            log.warning(f"Checkpoint {step} is damaged: {what}. It is set aside as {place}.")
        self.inbox.open()  # Do this first, or a reader could find the attempt and think it is dead.
        self._directory.begin(self._attempt)
        self._recorded = True

    def read_checkpoints(self, history: History) -> None:
        self._kept.read(self._directory, history)
        if self._recorded:
            self._frozen_copies = set(self._directory.frozen.digests())
            self._prune_frozen_copies()

    def add_row(self, row: Row) -> None:
        verdict = self._replay.check(row)
        self._history.add((replace(row, replay=verdict) if verdict else row).to_line())

    def add_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self._history.add(evaluation.to_line(step))

    def sync_history(self) -> None:
        self._history.sync()

    def conclude_replay(self) -> None:
        self._replay.conclude()

    def is_asked_to_save(self) -> bool:
        return self.inbox.wants_save

    def is_asked_to_stop(self) -> bool:
        return self.inbox.wants_stop

    def check(self) -> None:
        if self._ended:  # An abandoned save must stop: another process may own the run now.
            raise SaveFailed("The attempt has ended.")
        self._lock.check()

    def take_requests(self) -> None:
        """Mark the pending save requests as answered by the save that begins now."""
        self._answering = self.inbox.take_saves()

    def note_frozen_copy(self, digest: str) -> None:
        """Remember a frozen copy, so that it is deleted once no checkpoint refers to it."""
        self._frozen_copies.add(digest)

    def begin_save(self, step: int) -> None:
        self.check()
        self._folder.begin(step)

    def commit(self, describe: Callable[[], Manifest], pause: float, begun_at: float) -> None:
        """`describe` checks the draft and makes its manifest."""
        described = describe()
        self.check()
        self._lock.confirm()
        self._folder.commit(described)
        step, reasons = described.step, described.run.reasons
        seconds = time.monotonic() - begun_at
        times = {"pause": round(pause, 4), "seconds": round(seconds, 4), "time": time.time()}
        self.last_save = SaveTimes(pause, seconds)
        self._kept.add(described)
        answers = {"requests": self._answering} if self._answering else {}
        self._saves.add({"step": step, "reasons": reasons, **times, **answers})
        self._saves.sync()
        size = messages.size(described.bytes)
        log.info(f"saved step {step} ({', '.join(reasons)}): {size} in {seconds:.2f}s")

    def discard_draft(self) -> None:
        """Delete what a failed save left. If that fails too, the next attempt clears it."""
        # The draft may be what filled the disk.
        for pause in (0, _STRAGGLERS_SECONDS):
            time.sleep(pause)
            with contextlib.suppress(SaveFailed):
                self.check()
                self._folder.clear_leftovers()
                self._directory.frozen.clear_leftovers()

    def is_among_the_best(self, step: int, evaluation: Evaluation) -> bool:
        return self._kept.add_score(step, evaluation)

    def prune(self) -> None:
        for step in self._kept.unwanted() if self._recorded else ():
            self.check()
            self._folder.delete(step)
            self._kept.remove(step)
        self._prune_frozen_copies()

    def close(self) -> None:
        try:
            self._history.close()
        finally:
            self._saves.close()

    def end(self, step: int, outcome: Outcome, reason: str) -> None:
        if self._recorded:
            self.check()
            self._ended = True
            # A process that goes back keeps its lease, for its next attempt.
            lease = None if outcome == "recovering" else self._lock.lease_token
            self._directory.end(self._attempt.number, outcome, step, reason, lease=lease)

    def _prune_frozen_copies(self) -> None:
        """Delete the frozen copies that no checkpoint refers to."""
        # The steps are deleted first, so a reader that misses a copy finds its step pruned too.
        folder = self._directory.frozen
        if os.path.islink(folder.path):  # Other runs may share the folder that it points to.
            return
        for digest in self._kept.unwanted_copies(self._directory, self._frozen_copies):
            self.check()
            if digest in folder.digests():
                folder.delete(digest)
            self._frozen_copies.remove(digest)

    def _try_storage(self, size: int, frozen_bytes: int) -> None:
        """Fail now, not at the first save, if nothing can be written; warn of what may not fit."""
        folder, retention = self._folder, self._retention
        folder.try_storage()
        # An old checkpoint goes only once the new one is durable, so there is always one more.
        count = max(1, (retention.keep_last or 1) + retention.keep_best + 1 - len(folder.steps()))
        free = files.free_space(folder.path)
        if free is not None and free < size * count + frozen_bytes:
            once = f", and {messages.size(frozen_bytes)} for the frozen leaves" * (frozen_bytes > 0)
            log.warning(
                f"{folder.path} has {messages.size(free)} free, but needs space for {count} more "
                f"checkpoints of {messages.size(size)} each{once}. Free some space, or keep fewer."
            )
        if retention.keep_last == 1:
            log.warning("With keep_last: 1, a damaged checkpoint leaves nothing to fall back on.")


class NullWriter:
    """The writer of every host but the first. It does nothing, and nobody asks it anything."""

    last_save = None

    def _do_nothing(self, *_: object) -> None:
        pass

    def _say_no(self, *_: object) -> bool:
        return False

    add_row = add_evaluation = sync_history = conclude_replay = take_requests = _do_nothing
    note_frozen_copy = _do_nothing
    check = begin_save = commit = discard_draft = prune = close = end = _do_nothing
    is_asked_to_save = is_asked_to_stop = is_among_the_best = _say_no
