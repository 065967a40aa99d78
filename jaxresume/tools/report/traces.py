"""A run's training loss and its evaluations, thinned to what a chart of many lines can show."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxresume.run.directory.rows import Row

_COLUMNS = 160
_FEWEST_COLUMNS = 25


class Sample(NamedTuple):
    step: float
    example: float  # how many the run had read
    value: float | None  # None if it is not finite


@dataclass(frozen=True)
class Trace:
    losses: list[Sample]  # each column's mean
    metrics: dict[str, list[Sample]]
    steps_per_column: int = 1
    examples: int = 0


class MetricLog:
    """Collects the evaluations of the rows that pass, so that a history is read only once."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[Sample]] = {}

    def noting(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if row.evaluation:
                for name, value in row.evaluation.metrics.items():
                    self._metrics.setdefault(name, []).append(Sample(row.step, row.examples, value))
            yield row

    def thinned(self) -> dict[str, list[Sample]]:
        return {name: _extremes(samples) for name, samples in self._metrics.items()}


def trace(rows: Iterable[Row], last_step: int, furthest: int) -> Trace:
    """Thin a run's rows. `furthest`, the longest run's last step, sets the columns' width."""
    width = max(1, min(math.ceil(furthest / _COLUMNS), last_step // _FEWEST_COLUMNS))
    metrics, losses, examples, has_loss = MetricLog(), [], 0, False
    for _, group in itertools.groupby(metrics.noting(rows), lambda row: (row.step - 1) // width):
        column = list(group)
        finite = [row.loss for row in column if row.loss is not None]
        mean = sum(loss / len(finite) for loss in finite) if finite else None
        first, last = column[0], column[-1]
        losses.append(
            Sample((first.step + last.step) / 2, (first.examples + last.examples) / 2, mean)
        )
        if finite and last.loss is None and last.step == last_step:
            losses.append(Sample(last.step, last.examples, None))  # That is how it ended.
        examples = last.examples
        has_loss = has_loss or bool(finite) or any(row.skipped for row in column)
    # A loop that logs no loss must not be marked as not finite.
    return Trace(losses if has_loss else [], metrics.thinned(), width, examples)


def _extremes(samples: Sequence[Sample]) -> list[Sample]:
    """The first and last samples, and each column's lowest, highest and first non-finite one."""
    width = math.ceil(len(samples) / _COLUMNS)
    kept = {0, len(samples) - 1}
    for start in range(0, len(samples), width):
        column = list(enumerate(samples[start : start + width], start))
        finite = sorted((one.value, index) for index, one in column if one.value is not None)
        kept.update(index for _, index in finite[:1] + finite[-1:])
        kept.update([index for index, one in column if one.value is None][:1])
    return [samples[index] for index in sorted(kept)]
