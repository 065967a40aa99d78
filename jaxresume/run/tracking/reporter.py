"""Finished steps and evaluations, passed on to whoever watches the run. Host 0 alone does this."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from jaxresume.data.ramp import Ramp
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.journal import Line
from jaxresume.run.directory.rows import Row
from jaxresume.run.options import Options, Progress, RunInfo
from jaxresume.run.resume import drift
from jaxresume.run.tracking import tensorboard


class Reporter:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._sinks: list[Callable[[Line], object]] = []
        self._sizes: Ramp | None = None

    def open(
        self,
        directory: RunDirectory,
        attempt: Attempt,
        history: History,
        evaluated: bool,
        cleanup: contextlib.ExitStack,
    ) -> None:
        def past(first: int) -> Iterator[Line]:
            for row in history.rows(first):
                values = _of_step(row)
                if row.evaluation and (evaluated or row.step < attempt.step):
                    values |= _named("eval", row.evaluation.metrics)
                yield {"step": row.step, "time": row.time, "values": values}

        if stream := attempt.conditions.stream:
            self._sizes = drift.batch_sizes(stream)
        if self._options.tensorboard:
            folder = directory.path / tensorboard.FOLDER
            mirror = tensorboard.mirror(folder, attempt.number, attempt.step, past)
            self._sinks.append(cleanup.enter_context(mirror))
        if tracker := self._options.tracker:
            config = attempt.config or attempt.conditions.settings
            info = RunInfo(directory.identity(), str(directory.path), attempt.step, config)
            record = cleanup.enter_context(tracker(info))
            self._sinks.append(lambda line: record(line["step"], line["values"]))

    def step(self, row: Row, skipped_steps: int, last_step: int | None) -> None:
        if self._sinks:
            self._tell(row.step, row.time, _of_step(row))
        if on_step := self._options.on_step:
            on_step(self._progress(row, skipped_steps, last_step))

    def _progress(self, row: Row, skipped_steps: int, last_step: int | None) -> Progress:
        sizes = self._sizes
        batch_size = sizes.size_at(row.step) if sizes else None
        return Progress(
            step=row.step,
            last_step=last_step,
            epoch=row.epoch,
            examples=row.examples,
            loss=row.loss,
            skipped_steps=skipped_steps,
            metrics=row.metrics or {},
            batch_size=batch_size,
            examples_left=_rows_after(sizes, row.step, last_step) if sizes and last_step else None,
            **(row.speed._asdict() if row.speed else {}),
        )

    def evaluation(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._tell(step, time.time(), _named("eval", metrics))

    def _tell(self, step: int, when: float, values: dict[str, float]) -> None:
        for sink in self._sinks:
            sink({"step": step, "time": when, "values": values})


def _rows_after(sizes: Ramp, step: int, last_step: int) -> int:
    """How many rows the batches after `step` have, up to `last_step`."""
    if step + 1 >= sizes.steps[-1]:  # The size no longer changes, as in any run without a ramp.
        return (last_step - step) * sizes.sizes[-1]
    return sizes.rows_through(last_step) - sizes.rows_through(step)


def _of_step(row: Row) -> dict[str, float]:
    own = {"loss": row.loss, "epoch_loss": row.epoch_loss, "epoch": row.epoch}
    speed = _named("speed", row.speed.known() if row.speed else {})
    return _named("train", {**own, **(row.metrics or {})}) | speed


def _named(group: str, values: Mapping[str, float | None]) -> dict[str, float]:
    return {f"{group}/{name}": value for name, value in values.items() if value is not None}
