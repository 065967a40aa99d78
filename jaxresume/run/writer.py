"""All that changes a run's directory. Only host 0, which holds its lock, has an `RunWriter`."""

import contextlib
import time
from collections.abc import Mapping

from jaxresume import messages
from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.retention import Retention, Score, Stock, stock_of
from jaxresume.errors import Refused, SaveFailed
from jaxresume.messages import log
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import Attempt, Outcome, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.inbox import Inbox
from jaxresume.run.saving import scores
from jaxresume.storage import files
from jaxresume.storage.lock import Lock

# Orbax reports a failed write while others are still under way, and those make the draft anew.
_STRAGGLERS_SECONDS = 0.5


class RunWriter:
    def __init__(
        self, directory: RunDirectory, lock: Lock, attempt: Attempt, retention: Retention
    ) -> None:
        self._directory, self._folder = directory, directory.checkpoints
        self._lock, self._attempt, self._retention = lock, attempt, retention
        self.history = journal.JournalWriter(directory.history(attempt.number))
        self._saves = journal.JournalWriter(directory.saves(attempt.number))
        self.inbox = Inbox(directory, attempt.number)
        self._answering: list[str] = []
        self._recorded = self._ended = False
        self._stock: dict[int, Stock] = {}
        self._scores: dict[int, Score] = {}

    def begin(self, damaged: Mapping[int, str], state_bytes: int) -> None:
        """The attempt's first writes."""
        self._lock.sign()
        self._directory.create()
        self._folder.clear_leftovers()
        self._try_storage(state_bytes)
        for step, what in damaged.items():
            place = self._folder.set_aside(step, self._directory.damaged)
            log.warning(f"Checkpoint {step} is damaged: {what}. It is set aside as {place}.")
        self.inbox.open()  # First, or a reader could find the attempt and take it for dead.
        self._directory.begin(self._attempt)
        self._recorded = True

    def take_stock(self, history: History) -> None:
        """What is left out here is never pruned."""
        for step in self._folder.steps():
            try:
                saved = manifest.read(self._folder.of(step))
            except Damaged as damage:
                log.warning(f"{self._folder.of(step)} is left alone: {damage}.")
                continue
            if self._retention.keep_best and (
                score := scores.score_of(self._directory, history, saved)
            ):
                self._scores[step] = score
                if score.metrics is None and step != self._attempt.step:  # That one is owed it.
                    log.warning(
                        f"Checkpoint {step} may be the best and stays: its evaluation is missing "
                        "from the history."
                    )
            self._stock[step] = stock_of(saved)

    def check(self) -> None:
        if self._ended:  # A save that was given up on must not touch what may be another's now.
            raise SaveFailed("The attempt has ended.")
        self._lock.check()

    def take_requests(self) -> None:
        """The save that begins now answers all that have asked for one."""
        self._answering = self.inbox.take_saves()

    def begin_save(self, step: int) -> None:
        self.check()
        self._folder.begin(step)

    def commit(self, described: Manifest, pause: float, begun_at: float) -> None:
        self.check()
        self._folder.commit(described)
        step, reasons = described.step, described.run["reasons"]
        seconds = time.monotonic() - begun_at
        times = {"pause": round(pause, 4), "seconds": round(seconds, 4), "time": time.time()}
        self._stock[step] = stock_of(described)
        answers = {"requests": self._answering} if self._answering else {}
        self._saves.add({"step": step, "reasons": reasons, **times, **answers})
        self._saves.sync()
        size = messages.size(sum(file["size"] for file in described.files.values()))
        log.info(f"saved step {step} ({', '.join(reasons)}): {size} in {seconds:.2f}s")

    def discard_draft(self) -> None:
        """It may be what filled the disk. If it has to stay, the next attempt clears it."""
        for pause in (0, _STRAGGLERS_SECONDS):
            time.sleep(pause)
            with contextlib.suppress(SaveFailed):
                self.check()
                self._folder.clear_leftovers()

    def score(self, step: int, metrics: Mapping[str, float | None], data: str = "") -> bool:
        """Note an evaluation, and say whether its weights are among the best."""
        retention = self._retention
        if not retention.keep_best:
            return False
        if retention.best_metric not in metrics:
            raise Refused(
                f"keep_best goes by {retention.best_metric!r}, but the evaluation gives only "
                f"{', '.join(metrics)}. Set best_metric to one of those."
            )
        score = scores.new_score(self._attempt, metrics, data)
        known = [self._scores[at] for at in sorted(self._scores) if self._scores[at].metrics]
        if known and not score.compares_with(known[-1]):
            log.info("the evaluation data has changed: the best on the old data stay as well")
        newest = max(self._stock, default=0)  # A later step's save may still be in flight.
        every = {**self._scores, step: score}
        self._scores = {at: every[at] for at in every if at > newest or at in self._stock}
        return step in retention.best(self._scores)

    def prune(self) -> None:
        for step, reasons in self._retention.reasons(self._stock, self._scores).items():
            if self._recorded and not reasons:
                self.check()
                self._folder.delete(step)
                del self._stock[step]

    def close(self) -> None:
        try:
            self.history.close()
        finally:
            self._saves.close()

    def end(self, outcome: Outcome, step: int, reason: str) -> None:
        if self._recorded:
            self.check()
            self._ended = True
            self._directory.end(self._attempt.number, outcome, step, reason)

    def _try_storage(self, size: int) -> None:
        """Fail now, not at the first save, if nothing can be written; warn of what may not fit."""
        folder, retention = self._folder, self._retention
        folder.try_storage()
        # An old checkpoint goes only once the new one is durable, so there is always one more.
        count = max(1, (retention.keep_last or 1) + retention.keep_best + 1 - len(folder.steps()))
        free = files.free_space(folder.path)
        if free is not None and free < size * count:
            log.warning(
                f"{folder.path} has {messages.size(free)} free, but needs space for {count} more "
                f"checkpoints of {messages.size(size)} each. Free some space, or keep fewer."
            )
        if retention.keep_last == 1:
            log.warning("With keep_last: 1, a damaged checkpoint leaves nothing to fall back on.")
