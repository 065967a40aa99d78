"""Steps that were dispatched become rows of history, once the device has their values."""

import collections
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxresume.checkpoint import leaves, snapshot
from jaxresume.data.cursor import Span
from jaxresume.data.digest import as_text
from jaxresume.errors import Diverged, Refused
from jaxresume.messages import log
from jaxresume.run.control.agreement import digest_of
from jaxresume.run.directory import journal
from jaxresume.run.directory.journal import Line
from jaxresume.run.resume.replay import Replay


@dataclass(frozen=True)
class Totals:
    """Running sums. A checkpoint carries them, so they are the same wherever a stop fell."""

    epoch: int = 0
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0

    def after(self, epoch: int, loss: float | None, weight: float, skipped: bool) -> "Totals":
        totals = self if epoch == self.epoch else Totals(epoch, 0.0, 0.0, self.skipped)
        if skipped:
            in_a_row = self.skipped_in_a_row + 1
            return replace(totals, skipped=self.skipped + 1, skipped_in_a_row=in_a_row)
        if loss is None or not math.isfinite(loss * weight):
            loss = weight = 0.0
        return Totals(
            epoch, totals.epoch_loss + loss * weight, totals.epoch_weight + weight, self.skipped
        )


@dataclass
class PendingStep:
    step: int
    span: Span
    digest: int | jax.Array
    records: str
    values: dict[str, Any]
    time: float
    marker: jax.Array | None = None  # ready when the step is, for a loop that logs no array
    totals: Totals | None = None  # set once the row is written

    def arrays(self) -> list[Any]:
        return [
            x for x in (*self.values.values(), self.marker, self.digest) if isinstance(x, jax.Array)
        ]


@dataclass(frozen=True)
class HistoryWriter:
    """What host 0 does with a row. The other hosts only keep count."""

    writer: journal.JournalWriter
    replay: Replay

    def write(self, row: Line) -> None:
        verdict = self.replay.check(row)
        self.writer.add({**row, "replay": verdict} if verdict else row)


class StepRecorder:
    """Both the loop and the saving thread settle entries, so that neither waits for the other."""

    def __init__(
        self, scribe: HistoryWriter | None, totals: Totals, max_skipped: int | None
    ) -> None:
        self._scribe, self._max_skipped = scribe, max_skipped
        self._totals = totals
        self._open: collections.deque[PendingStep] = collections.deque()
        self._unreported: collections.deque[tuple[Line, Totals]] = collections.deque()
        self._lock = threading.Lock()
        self.failure: Exception | None = None
        self._loss_was_finite = True

    def add(self, entry: PendingStep) -> None:
        with self._lock:
            self._open.append(entry)

    def settle(self, through: int) -> None:
        """Write the rows up to step `through`, waiting for the device, and any that are ready."""
        while self.failure is None:
            with self._lock:
                entry = self._open[0] if self._open else None
            if entry is None:
                return
            arrays = entry.arrays()
            pending = [array for array in arrays if not array.is_ready()]
            if pending and entry.step > through:
                return
            # Each wait lets go of the interpreter. One is needed anyway, to raise a step's error.
            for array in pending or arrays[:1]:
                array.block_until_ready()
            with self._lock:
                if self.failure is None and self._open and self._open[0] is entry:
                    try:
                        self._write(self._open.popleft())
                    except Exception as error:
                        self.failure = error

    def seal(self, entry: PendingStep) -> Totals:
        """Make the history durable through `entry`. A step that failed a check is never saved."""
        self.settle(entry.step)
        if entry.totals is None:
            assert self.failure is not None
            raise self.failure
        if self._scribe:
            self._scribe.writer.sync()
        return entry.totals

    def note(self, step: int, **fields: Any) -> None:
        """Add to the row of the latest step, which has been settled."""
        if self._scribe:
            with self._lock:
                self._scribe.writer.add({"step": step, **fields})

    def unreported(self) -> Iterator[tuple[Line, Totals]]:
        while self._unreported:
            yield self._unreported.popleft()

    def conclude(self) -> None:
        if self._scribe:
            self._scribe.replay.conclude()

    def _write(self, entry: PendingStep) -> None:
        span, values = entry.span, as_numbers(entry.values)
        loss, skipped = values.pop("loss", None), bool(values.pop("skipped", False))
        weight = values.pop("loss_weight", None)
        totals = self._totals.after(
            span.start.epoch, loss, span.examples if weight is None else weight, skipped
        )
        row: Line = {
            "step": entry.step,
            "epoch": span.start.epoch,
            "offset": span.start.offset,
            "examples": span.end.examples,
            "batch": as_text(digest_of(entry.digest)),
            "records": entry.records,
            "loss": loss,
            "skipped": skipped,
            "time": round(entry.time, 4),
        }
        extras = {
            "metrics": values or None,
            "epoch_loss": _mean(totals) if span.ends_epoch else None,
        }
        row.update({key: value for key, value in extras.items() if value is not None})
        self._totals = totals
        if self._scribe:
            self._scribe.write(row)
            self._unreported.append((row, totals))
            self._tell(entry, row, totals)
        if self._max_skipped is not None and totals.skipped_in_a_row >= self._max_skipped:
            raise Diverged(
                f"The run has diverged: {totals.skipped_in_a_row} steps in a row, up to step "
                f"{entry.step}, were not finite. Lower the learning rate, clip the gradients or "
                "look at the data; then run again with --allow-change for what you changed."
            )
        entry.totals = totals

    def _tell(self, entry: PendingStep, row: Line, totals: Totals) -> None:
        finite = row["skipped"] or row["loss"] is not None or "loss" not in entry.values
        if self._loss_was_finite and not finite:
            log.warning(f"The loss of step {entry.step} is not finite.")
        self._loss_was_finite = finite
        if totals.skipped_in_a_row == 1:
            log.warning(
                f"Step {entry.step} was not finite and is skipped ({totals.skipped} in all)."
            )
        if "epoch_loss" in row:
            log.info(
                f"epoch {row['epoch']} done at step {entry.step}: loss {row['epoch_loss']:.4f}"
            )


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in values.items():
        is_number = leaves.is_data(value) and not leaves.is_key(value)
        if not is_number or np.size(value) != 1:
            found = f"has the shape {value.shape}" if is_number else f"is a {type(value).__name__}"
            raise Refused(f"{name} {found}, and only single numbers can be recorded.")
    return dict(values)


def marker_for(values: Mapping[str, Any], state: Any) -> jax.Array | None:
    """If no logged value is on the device, something to wait for once the state is donated."""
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


def as_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Python numbers, with None for those that JSON cannot hold."""
    numbers = {name: np.asarray(value).item() for name, value in values.items()}
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}


def _mean(totals: Totals) -> float | None:
    return totals.epoch_loss / totals.epoch_weight if totals.epoch_weight else None
