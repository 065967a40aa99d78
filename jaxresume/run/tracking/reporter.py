"""Finished steps and evaluations, passed on to whoever watches the run. Host 0 alone does this."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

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
            known = (row.epoch, row.examples, row.loss, skipped_steps, row.metrics or {})
            on_step(self._with_sizes(Progress(row.step, last_step, *known, *(row.speed or ()))))

    def _with_sizes(self, now: Progress) -> Progress:
        if (sizes := self._sizes) is None:
            return now
        left = now.last_step and sizes.rows_through(now.last_step) - sizes.rows_through(now.step)
        return replace(now, batch_size=sizes.size_at(now.step), examples_left=left)

    def evaluation(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._tell(step, time.time(), _named("eval", metrics))

    def _tell(self, step: int, when: float, values: dict[str, float]) -> None:
        for sink in self._sinks:
            sink({"step": step, "time": when, "values": values})


def _of_step(row: Row) -> dict[str, float]:
    own = {"loss": row.loss, "epoch_loss": row.epoch_loss, "epoch": row.epoch}
    speed = _named("speed", row.speed.known() if row.speed else {})
    return _named("train", {**own, **(row.metrics or {})}) | speed


def _named(group: str, values: Mapping[str, float | None]) -> dict[str, float]:
    return {f"{group}/{name}": value for name, value in values.items() if value is not None}
