"""`Run`: saving, stopping and resuming, around a training step of the caller's own."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal

import jax

from jaxresume import hosts, messages, peers
from jaxresume.checkpoint.retention import Retention
from jaxresume.data.stream import Pipeline, Stream
from jaxresume.errors import Error, Refused, whole_number
from jaxresume.run.control.signals import Signals
from jaxresume.run.control.watchdog import Watchdog
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.durations import Duration
from jaxresume.run.evaluation import EarlyStopping
from jaxresume.run.loader import Batch
from jaxresume.run.loop import Loop
from jaxresume.run.options import (
    Options,
    Progress,
    Tracker,
    as_settings,
    count,
    direction,
    duration,
)
from jaxresume.run.resume.drift import Settings
from jaxresume.run.resume.opening import open_run
from jaxresume.run.saving.triggers import Triggers
from jaxresume.storage.files import PathLike


class Run:
    """Starts or resumes the run in `directory`. docs/library.md describes every argument.

    ```python
    with jr.Run("runs/a", state, stream, every="5m") as run:
        for batch in run:
            run.state, loss = train_step(run.state, batch)
            run.log(loss=loss)
    ```
    """

    def __init__(
        self,
        directory: PathLike,
        state: Any,
        stream: Stream,
        *,
        steps: int | None = None,
        every_steps: int | None = None,
        every: Duration | None = None,
        every_epochs: int | None = 1,
        keep_last: int | None = 2,
        keep_every_steps: int | None = None,
        keep_best: int = 0,
        best_metric: str = "loss",
        best_mode: Literal["min", "max"] | None = None,
        settings: Mapping[str, Any] | Settings | None = None,
        allow_change: Iterable[str] = (),
        batch_sharding: jax.sharding.Sharding | None = None,
        evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
        eval_every_steps: int | None = None,
        max_time: Duration | None = None,
        hang_timeout: Duration | None = None,
        max_skipped_steps: int | None = 20,
        init_from: PathLike | Callable[[Any], Any] | None = None,
        init_only: Sequence[str] | None = None,
        on_step: Callable[[Progress], None] | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        tensorboard: bool = False,
        tracker: Tracker | None = None,
    ) -> None:
        if not isinstance(stream, Stream):
            raise Refused(f"A Run needs a jaxresume.Stream, not a {type(stream).__name__}.")
        if (keep_best or patience) and evaluate is None:
            what = "keep_best" if keep_best else "patience"
            raise Refused(f"{what} goes by an evaluation, and this run has none. Give it one.")
        mode, settings = direction(best_metric, best_mode), as_settings(settings)
        self._given = state
        self._directory, self._pipeline = RunDirectory(directory), Pipeline(stream)
        self._options = Options(
            steps=count("steps", steps),
            triggers=Triggers(
                count("every_steps", every_steps),
                duration("every", every),
                count("every_epochs", every_epochs),
                count("keep_every_steps", keep_every_steps),
                count("eval_every_steps", eval_every_steps),
            ),
            retention=Retention(
                count("keep_last", keep_last),
                count("keep_every_steps", keep_every_steps),
                whole_number("keep_best", keep_best, minimum=0),
                best_metric,
                mode,
            ),
            settings=settings,
            allow_change=[allow_change] if isinstance(allow_change, str) else list(allow_change),
            batch_sharding=batch_sharding,
            evaluate=evaluate,
            max_time=duration("max_time", max_time),
            hang_timeout=duration("hang_timeout", hang_timeout),
            max_skipped_steps=count("max_skipped_steps", max_skipped_steps),
            init_from=init_from,
            init_only=init_only,
            on_step=on_step,
            patience=EarlyStopping(
                count("patience", patience),
                abs(min_delta),
                best_metric,
                mode,
                settings.evaluation_data,
            ),
            tensorboard=tensorboard,
            tracker=tracker,
            launched=time.time(),
            began=time.monotonic(),
        )
        self._loop: Loop | None = None
        self._closed = False

    def __enter__(self) -> "Run":
        if self._loop is not None:
            raise RuntimeError("A Run is entered once. To resume, make a new one.")
        messages.show_by_default(hosts.is_first())
        peers.start()
        hosts.compile_alike()
        with contextlib.ExitStack() as cleanup:
            signals = cleanup.enter_context(Signals())
            resources = cleanup.enter_context(contextlib.ExitStack())
            watchdog = Watchdog(self._options.hang_timeout, lambda _: None)

            @contextlib.contextmanager
            def watched() -> Iterator[None]:
                # Of many hosts, none may leave alone.
                alone = signals.nothing_to_save if hosts.count() == 1 else contextlib.nullcontext
                with watchdog.watching(), alone():
                    yield

            opened = open_run(
                self._directory, self._given, self._pipeline, self._options, resources, watched
            )
            self._given, self._held = None, opened.state
            self._loop = loop = Loop(self._options, opened, signals)
            self._steps = loop.steps()

            def abandon(error: Error) -> None:
                resources.callback(loop.abandon, error)
                resources.__exit__(type(error), error, None)

            cleanup.enter_context(peers.needed(abandon))
            cleanup.push(loop.close)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closed = True
        self._cleanup.__exit__(kind, error, traceback)

    def __iter__(self) -> Iterator[Batch]:
        """The batches, on the devices. Asking for the next one finishes the current step."""
        if self._loop is None or self._closed:
            raise RuntimeError("Loop over a Run inside its block: `with jr.Run(...) as run:`.")
        return self._steps

    @property
    def state(self) -> Any:
        """The restored state once the block is entered. Assign each step's result to it."""
        return self._given if self._loop is None else self._held.get()

    @state.setter
    def state(self, state: Any) -> None:
        if self._loop is None:
            self._given = state
        else:
            self._held.set(state)

    @property
    def step(self) -> int:
        """The current step, from 1. Before the loop, the step that was restored, or 0."""
        return self._entered.at.step

    @property
    def epoch(self) -> int:
        """The epoch of the current step's first example, from 0."""
        return self._entered.at.epoch

    @property
    def ends_epoch(self) -> bool:
        return self._entered.at.ends_epoch

    @property
    def last_step(self) -> int | None:
        """The step at which the limits will end the run, if they will."""
        return self._entered.last_step

    def log(self, **values: Any) -> None:
        """Record scalars for this step, without waiting for the device.

        `loss` is checked when steps are run again, and averaged over each epoch, weighted by
        `loss_weight` (by default the step's examples). `skipped` marks a step that was not applied.
        """
        self._entered.log(values)

    def finish(self) -> None:
        """End the run for good after this step, saved.

        If only some of many hosts call it in the loop's body, all may make one more step first.
        """
        self._entered.finish()

    def batches(self, stream: Stream) -> Iterator[Batch]:
        """Another stream's batches on the devices, for `evaluate`. A stop is heard between them."""
        return self._entered.batches(stream)

    @property
    def _entered(self) -> Loop:
        if self._loop is None:
            raise RuntimeError("This Run has not been entered: use `with jr.Run(...) as run:`.")
        return self._loop


def log_as_they_are(run: Run, values: dict[str, jax.Array]) -> None:
    """`run.log` with no check and no copy, for scalars that nothing will donate."""
    run._entered.log(values, copy=False)
