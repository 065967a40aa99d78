"""One save at a time, in the background; then the checkpoints that it makes needless go."""

import contextlib
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jaxresume import messages
from jaxresume.checkpoint import leaves, manifest
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.retention import Retention
from jaxresume.checkpoint.write import Write
from jaxresume.data.cursor import Cursor
from jaxresume.errors import Refused, SaveFailed
from jaxresume.messages import log
from jaxresume.run import journal
from jaxresume.run.attempts import RunDirectory
from jaxresume.run.history import History
from jaxresume.storage import files
from jaxresume.storage.lock import Lock


class Keeper:
    """Applies the retention rules to the checkpoints on disk."""

    def __init__(self, directory: RunDirectory, retention: Retention, history: History) -> None:
        self._folder, self._retention = directory.checkpoints, retention
        self._finite: dict[int, bool] = {}
        for step in self._folder.steps():
            try:
                self._finite[step] = not manifest.read(self._folder.of(step)).not_finite
            except Damaged as damage:
                log.warning(f"{self._folder.of(step)} is left alone: {damage}.")
        scored = self._finite if retention.keep_best else ()
        self._scores = {step: history.row(step).get("eval", {}) for step in scored}

    def add(self, step: int, finite: bool) -> None:
        self._finite[step] = finite

    def score(self, step: int, metrics: Mapping[str, float | None]) -> bool:
        """Note an evaluation, and say whether its weights are among the best."""
        retention = self._retention
        if not retention.keep_best:
            return False
        if retention.best_metric not in metrics:
            raise Refused(
                f"keep_best goes by {retention.best_metric!r}, but the evaluation gives only "
                f"{', '.join(metrics)}. Set best_metric to one of those."
            )
        scores = {**self._scores, step: dict(metrics)}
        newest = max(self._finite, default=0)  # A later step's save may still be in flight.
        self._scores = {at: scores[at] for at in scores if at > newest or at in self._finite}
        return step in retention.ranked(scores)[: retention.keep_best]

    def prune(self, lock: Lock) -> None:
        for step, reasons in self._retention.reasons(self._finite, self._scores).items():
            if not reasons:
                lock.check()
                self._folder.delete(step)
                del self._finite[step]


class Saver:
    def __init__(
        self, directory: RunDirectory, attempt: int, lock: Lock, keeper: Keeper, step: int
    ) -> None:
        self._folder, self._lock, self._keeper = directory.checkpoints, lock, keeper
        self._journal = journal.Writer(directory.saves(attempt))
        self._thread = ThreadPoolExecutor(1, "jaxresume-save")
        self._in_flight: Future[None] | None = None
        self._as_last_saved: dict[str, Callable[[], Any]] = {}
        self.begun = self.committed = step
        self.begun_at = time.monotonic()

    @property
    def busy(self) -> bool:
        return self._in_flight is not None and not self._in_flight.done()

    def wait(self) -> None:
        """Until no save is in flight. Raises what the last one raised, once."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    def remember(self, state: Tree) -> None:
        """Weakly, so that no second copy of the state stays alive."""
        self._as_last_saved = {name: _weakly(leaf) for name, leaf in leaves.named(state).items()}

    def begin(
        self,
        step: int,
        state: Tree,
        cursor: Cursor,
        reasons: list[str],
        describe: Callable[[], dict[str, Any]],
        since: float,
    ) -> None:
        """`since` is when the loop paused for this; `describe` is called in the background."""
        self._require_advanced(state)
        self._lock.check()
        self.remember(state)
        self._folder.begin(step)
        write = Write(self._folder.draft(step), step, state, cursor.to_state())
        self.begun, self.begun_at = step, time.monotonic()
        line = {"step": step, "reasons": reasons, "pause": round(self.begun_at - since, 4)}
        self._in_flight = self._thread.submit(self._finish, write, describe, line)

    def close(self) -> None:
        self._thread.shutdown()
        self._journal.close()

    def _finish(
        self, write: Write, describe: Callable[[], dict[str, Any]], line: journal.Line
    ) -> None:
        step = line["step"]
        try:
            described = write.finish(describe)
            self._lock.check()
            self._folder.commit(described)
        except Exception:
            # It may be what filled the disk. If it stays, the next attempt clears it.
            with contextlib.suppress(SaveFailed):
                self._lock.check()
                self._folder.clear_leftovers()
            raise
        self.committed, seconds = step, time.monotonic() - self.begun_at
        self._journal.add({**line, "seconds": round(seconds, 4), "time": time.time()})
        self._journal.sync()
        size = messages.size(sum(file["size"] for file in described.files.values()))
        log.info(f"saved step {step} ({', '.join(line['reasons'])}): {size} in {seconds:.2f}s")
        self._keeper.add(step, finite=not described.not_finite)
        self._keeper.prune(self._lock)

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


def check_storage(directory: RunDirectory, state: Tree, retention: Retention) -> None:
    """Fail now, not at the first save, if nothing can be written; warn of what may not fit."""
    folder = directory.checkpoints
    files.write(folder.draft(0), bytes(4096))
    files.remove(folder.draft(0))
    size = sum(leaves.nbytes(leaves.describe(*item)) for item in leaves.named(state).items())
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


def _weakly(leaf: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(leaf)
    except TypeError:  # a number
        return lambda: leaf
