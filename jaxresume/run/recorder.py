"""Steps that were dispatched become rows of history, once the device has their values."""

import collections
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax

from jaxresume import hosts
from jaxresume.checkpoint import leaves, snapshot
from jaxresume.checkpoint.facts import Totals
from jaxresume.data.cursor import Span
from jaxresume.data.digest import as_text
from jaxresume.errors import Diverged
from jaxresume.messages import log
from jaxresume.run.control.agreement import digest_of
from jaxresume.run.directory.rows import Evaluation, Row
from jaxresume.run.recovery.recoverer import NewAttemptNeeded, Recoverer
from jaxresume.run.scalars import as_numbers
from jaxresume.run.tracking.speed import Speedometer
from jaxresume.run.writer import NullWriter, RunWriter


@dataclass
class PendingStep:
    step: int
    span: Span
    digest: int | jax.Array
    records: str
    values: Mapping[str, object]
    time: float
    marker: jax.Array | None = None  # ready when the step is, for a loop that logs no array
    totals: Totals | None = None  # set once the row is written

    def arrays(self) -> list[jax.Array]:
        return [
            x for x in (*self.values.values(), self.marker, self.digest) if isinstance(x, jax.Array)
        ]


class StepRecorder:
    """Writes a row of history for each step, once the device has finished that step.

    Both the loop and the saving thread may write the rows, so that neither waits for the other.
    """

    def __init__(
        self,
        writer: RunWriter | NullWriter,
        totals: Totals,
        max_skipped: int | None,
        speedometer: Speedometer,
        recoverer: Recoverer,
    ) -> None:
        self._writer, self._recoverer = writer, recoverer
        self._max_skipped = None if recoverer.policy else max_skipped
        self.speedometer = speedometer
        self._reports = hosts.is_first()
        self.latest: PendingStep | None = None
        self._totals = totals
        self._open: collections.deque[PendingStep] = collections.deque()
        self._unreported: collections.deque[tuple[Row, Totals]] = collections.deque()
        self._lock = threading.Lock()
        self.failure: Exception | None = None
        self._loss_was_finite = True

    def add(self, pending: PendingStep) -> None:
        with self._lock:
            self._open.append(pending)
        self.latest = pending

    def settle(self, through: int) -> None:
        """Write the rows up to step `through`, waiting for the device, and any that are ready."""
        while self.failure is None:
            with self._lock:
                pending = self._open[0] if self._open else None
            if pending is None:
                return
            arrays = pending.arrays()
            if pending.step > through and not all(map(_is_ready, arrays)):
                return
            # Each wait releases the GIL, which is slow. One is needed, to raise a step's error.
            for number, array in enumerate(arrays):
                if number == 0 or not _is_ready(array):
                    array.block_until_ready()
            with self._lock:
                if self.failure is None and self._open and self._open[0] is pending:
                    try:
                        self._write(self._open.popleft())
                    except Exception as error:
                        self.failure = error

    def drop_steps_past_a_spike(self) -> None:
        """Forget the steps that were dispatched after a spike, and clear the spike's failure."""
        with self._lock:
            if isinstance(self.failure, NewAttemptNeeded):
                self._open.clear()
                self.failure = None

    def seal(self, pending: PendingStep) -> Totals:
        """Make the history durable through `pending`. A step that failed a check is never saved."""
        self.settle(pending.step)
        if pending.totals is None:
            assert self.failure is not None
            raise self.failure
        self._writer.sync_history()
        return pending.totals

    def add_evaluation(self, step: int, evaluation: Evaluation) -> None:
        """Add to the row of the latest step, which has been settled."""
        with self._lock:
            self._writer.add_evaluation(step, evaluation)

    def unreported(self) -> Iterator[tuple[Row, Totals]]:
        while self._unreported:
            yield self._unreported.popleft()

    def _write(self, pending: PendingStep) -> None:
        span, values = pending.span, as_numbers(pending.values)
        loss, skipped = values.pop("loss", None), bool(values.pop("skipped", False))
        weight = values.pop("loss_weight", None)
        totals = self._totals.after(
            span.start.epoch, loss, span.examples if weight is None else weight, skipped
        )
        row = Row(
            step=pending.step,
            epoch=span.start.epoch,
            offset=span.start.offset,
            examples=span.end.examples,
            batch=as_text(digest_of(pending.digest)),
            records=pending.records,
            loss=loss,
            skipped=skipped,
            time=round(pending.time, 4),
            metrics=values or None,
            epoch_loss=totals.mean_loss if span.ends_epoch else None,
            speed=self.speedometer.after_step(span.end.examples),
        )
        self._totals = totals
        self._writer.add_row(row)
        if self._reports:
            self._unreported.append((row, totals))
            self._log_events(pending, row, totals)
            if self._recoverer.policy:
                self._recoverer.check_row(row, totals, span.examples, "loss" in pending.values)
        if self._max_skipped is not None and totals.skipped_in_a_row >= self._max_skipped:
            raise Diverged(
                f"The run has diverged: {totals.skipped_in_a_row} steps in a row, up to step "
                f"{pending.step}, were not finite. Lower the learning rate, clip the gradients or "
                "look at the data; then run again with --allow-change for what you changed."
            )
        pending.totals = totals

    def _log_events(self, pending: PendingStep, row: Row, totals: Totals) -> None:
        finite = row.skipped or row.loss is not None or "loss" not in pending.values
        if self._loss_was_finite and not finite:
            log.warning(f"The loss of step {pending.step} is not finite.")
        self._loss_was_finite = finite
        if totals.skipped_in_a_row == 1:
            log.warning(
                f"Step {pending.step} was not finite and is skipped ({totals.skipped} in all)."
            )
        if row.epoch_loss is not None:
            log.info(f"epoch {row.epoch} done at step {pending.step}: loss {row.epoch_loss:.4f}")


def _is_ready(array: jax.Array) -> bool:
    return bool(array.is_ready())  # type: ignore[attr-defined]


def marker_for(values: Mapping[str, object], state: leaves.Tree) -> jax.Array | None:
    """A small array that becomes ready when the step does. None if a logged value serves."""
    # It is a copy, because the next step may donate the state.
    if any(isinstance(value, jax.Array) for value in values.values()):
        return None
    arrays = [x for x in jax.tree.leaves(state) if isinstance(x, jax.Array) and not x.is_deleted()]
    smallest = min((x for x in arrays if x.size), key=lambda array: array.size, default=None)
    if smallest is None:
        return None
    marker: jax.Array = snapshot.copy(smallest)
    if not leaves.is_key(marker):
        return marker
    with jax.set_mesh(None):  # A typed key cannot say whether it is ready.
        return jax.random.key_data(marker)
