"""Finished steps and evaluations, passed on to whoever watches the run. Host 0 alone does this."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.journal import Line
from jaxresume.run.directory.rows import Row
from jaxresume.run.loader import Batch
from jaxresume.run.options import Options, Progress, RunInfo
from jaxresume.run.tracking import tensorboard

_STEPS_IN_A_RATE = 50


class Reporter:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._sinks: list[Callable[[Line], object]] = []
        # For each recent step: the monotonic clock when it was reported, and the examples so far.
        self._recent: collections.deque[tuple[float, int]] = collections.deque(
            maxlen=_STEPS_IN_A_RATE
        )
        self._tokens_per_example = options.tokens_per_example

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

        if self._options.tensorboard:
            folder = directory.path / tensorboard.FOLDER
            mirror = tensorboard.mirror(folder, attempt.number, attempt.step, past)
            self._sinks.append(cleanup.enter_context(mirror))
        if tracker := self._options.tracker:
            config = attempt.config or attempt.conditions.settings
            info = RunInfo(directory.identity(), str(directory.path), attempt.step, config)
            record = cleanup.enter_context(tracker(info))
            self._sinks.append(lambda line: record(line["step"], line["values"]))

    def note_batch(self, batch: Batch) -> None:
        """Unless told otherwise, a row of `tokens` holds an example's inputs and one token more."""
        tokens = batch.get("tokens")
        if self._options.tokens_per_example is None and tokens is not None and tokens.ndim == 2:
            self._tokens_per_example = tokens.shape[1] - 1

    def step(self, row: Row, skipped_steps: int, last_step: int | None) -> None:
        if not (self._sinks or self._options.on_step):
            return
        now = time.monotonic()
        self._recent.append((now, row.examples))
        then, examples_then = self._recent[0]
        examples = (row.examples - examples_then) / (now - then) if now > then else None
        tokens = examples and self._tokens_per_example and examples * self._tokens_per_example
        if self._sinks:
            speed = _named("speed", {"examples_per_second": examples, "tokens_per_second": tokens})
            self._tell(row.step, row.time, _of_step(row) | speed)
        if on_step := self._options.on_step:
            known = (row.epoch, row.examples, row.loss, skipped_steps)
            on_step(Progress(row.step, last_step, *known, row.metrics or {}, examples, tokens))

    def evaluation(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._tell(step, time.time(), _named("eval", metrics))

    def _tell(self, step: int, when: float, values: dict[str, float]) -> None:
        for sink in self._sinks:
            sink({"step": step, "time": when, "values": values})


def _of_step(row: Row) -> dict[str, float]:
    own = {"loss": row.loss, "epoch_loss": row.epoch_loss, "epoch": row.epoch}
    return _named("train", {**own, **(row.metrics or {})})


def _named(group: str, values: Mapping[str, float | None]) -> dict[str, float]:
    return {f"{group}/{name}": value for name, value in values.items() if value is not None}
