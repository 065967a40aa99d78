"""`Run`: saving, stopping and resuming, around a training step of the caller's own."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Literal

import jax

from jaxresume import hosts, messages, peers
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.retention import Retention, direction
from jaxresume.errors import Refused, whole_number
from jaxresume.run import set_names
from jaxresume.run.attempting import Attempts
from jaxresume.run.control.notices import listener, names
from jaxresume.run.control.signals import Signals
from jaxresume.run.datasets.choice import as_dataset
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.durations import Duration, seconds_or_auto
from jaxresume.run.evaluation import EarlyStopping, Evaluate
from jaxresume.run.loader import Batch
from jaxresume.run.loop import Loop
from jaxresume.run.options import (
    Options,
    Progress,
    Tracker,
    as_settings,
    count,
    duration,
    positive,
    subtrees,
    without_epochs,
)
from jaxresume.run.recovery.policy import as_policy
from jaxresume.run.resume import rehearsal
from jaxresume.run.resume.drift import Settings
from jaxresume.run.resume.step_code import StepCode, StepFunction, as_step_code
from jaxresume.run.saving.triggers import Triggers
from jaxresume.run.tracking.speed import Flops
from jaxresume.storage.files import PathLike


class Run:
    """Starts the run in `directory`, or resumes it from its newest undamaged checkpoint.

    Args:
        directory: Where the run is kept: a folder, `gs://bucket/path` or `s3://bucket/path`.
        state: A pytree of all that a step reads and changes, or a function that makes one.
        stream: The training data: a `Stream`, or a pipeline of this host's batches. That is a Grain
            dataset, an iterable with `state_dict` and `load_state_dict`, or one whose iterator has
            `get_state` and `set_state`.
        dataset: Another name for `stream`.
        steps: The last step. The end of the data is the other limit.
        every_steps: Save at each multiple of this.
        every: Save this long after the last save began, such as "5m". "auto" chooses the interval
            from what a save costs and how often the run has lost work.
        every_epochs: Save after this many epochs. The last step is always saved. A pipeline has no
            epochs: with no other trigger, it is saved every ten minutes, unless this is None.
        keep_last: How many of the newest checkpoints to keep. None keeps all.
        keep_every_steps: Save at each multiple of this, and never delete those checkpoints.
        keep_best: How many of the best evaluated steps to keep.
        best_metric: The evaluation's metric that `keep_best` and `patience` use.
        best_mode: "min" or "max". Needed for metrics other than "loss", "accuracy", "perplexity"
            and "bits_per_byte". Those may have a set's name before them: "code/loss".
        settings: Your hyperparameters. A resume refuses a change that `allow_change` does not name.
        allow_change: The keys that may change at this resume: keys of `settings`,
            "data.batch_size", "data.batch_ramp", "data.transform", "data.objects", "step.code", or
            "data.train" for a mixture's weights.
        train_step: Your step, as a function of the state and a batch. It is only traced, so that a
            resume can tell whether its code has changed.
        strict: Refuse a resume that is found not to be exact. By default that is a warning.
        batch_sharding: For the batches. By default, rows are split along the mesh's first axis.
        evaluate: `(state) -> {name: number}`. Its results go into the history.
        eval_every_steps: Evaluate at each multiple of this; by default at each epoch's end. The
            last step is always evaluated.
        max_time: Save and raise `Preempted` this long after the `Run` is made.
        hang_timeout: With no progress for this long, print each thread's stack and exit with 1.
        notice: Stop as at SIGTERM when the machine is about to be taken away: "gce", "aws" or
            "azure" asks that cloud's metadata server, and "file:PATH" waits for that file.
        notice_time: How long the machine has after a notice, or after SIGTERM. A save that may not
            fit gets a warning. By default the cloud's shortest notice, or 30 seconds for a file.
        max_skipped_steps: This many skipped steps in a row end the run as diverged.
        on_spike: Recover from a loss spike or a divergence: a mapping with any of `threshold`,
            `window`, `skip_before`, `skip_after` and `limit`; `{}` takes the defaults. The loop
            then goes on from an earlier `run.step`, so it must read `run.state` at each step.
        init_from: A run or a checkpoint that a new run takes its state from, or a function from
            the initial state to another. A resume ignores it, except to repair a frozen copy.
        init_only: The top-level keys of the state that `init_from` fills; by default all.
        frozen: Leaves or subtrees of the state that do not change, such as "params/embed". They
            are stored once in the run, and not in each checkpoint. Each save checks them.
        on_step: Called on host 0 with the `Progress` of each finished step.
        patience: End the run after this many evaluations with no better `best_metric`.
        min_delta: By how much a score must be better to count for `patience`.
        tensorboard: Write event files to `directory/tensorboard`.
        tracker: Called at each attempt with an object that has the run's `id`, `path`, `step` and
            `config`. It returns a context manager that yields a function `record(step, values)`.
        tokens_per_example: For `tokens_per_second`. By default it follows from a `tokens` column.
        flops_per_example: The operations that training on one example takes, for the MFU; or a
            function that finds that number from a batch, once for each set of shapes.
        peak_flops: One device's operations a second, for the MFU. Known for the common TPUs and
            data-centre GPUs.

    Raises:
        Preempted: After the save for a stop signal, a notice or `max_time`. A `SystemExit` with 75.
        Stopped: After the save for `jaxresume stop`. It is a `SystemExit` with 3.
        Refused: An argument is wrong, the run is in use, or something has changed without consent.
        SaveFailed: A checkpoint or the history could not be written.
        ReadFailed: The storage did not answer.

    Example:
        >>> with jr.Run("runs/a", state, stream, every="5m") as run:
        ...     for batch in run:
        ...         run.state, loss = train_step(run.state, batch)
        ...         run.log(loss=loss)
    """

    def __init__(
        self,
        directory: PathLike,
        state: Tree,
        stream: Iterable[object] | PipelineDataset | None = None,
        *,
        dataset: Iterable[object] | None = None,
        steps: int | None = None,
        every_steps: int | None = None,
        every: Duration | None = None,
        every_epochs: int | None = 1,
        keep_last: int | None = 2,
        keep_every_steps: int | None = None,
        keep_best: int = 0,
        best_metric: str = "loss",
        best_mode: Literal["min", "max"] | None = None,
        settings: Mapping[str, object] | Settings | None = None,
        allow_change: Iterable[str] = (),
        train_step: StepFunction | StepCode | None = None,
        strict: bool = False,
        batch_sharding: jax.sharding.Sharding | None = None,
        evaluate: Evaluate | None = None,
        eval_every_steps: int | None = None,
        max_time: Duration | None = None,
        hang_timeout: Duration | None = None,
        notice: str | None = None,
        notice_time: Duration | None = None,
        max_skipped_steps: int | None = 20,
        on_spike: Mapping[str, float] | None = None,
        init_from: PathLike | Callable[[Tree], Tree] | None = None,
        init_only: Sequence[str] | None = None,
        frozen: Iterable[str] | None = None,
        on_step: Callable[[Progress], None] | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        tensorboard: bool = False,
        tracker: Tracker | None = None,
        tokens_per_example: int | None = None,
        flops_per_example: Flops | None = None,
        peak_flops: float | None = None,
    ) -> None:
        if (stream is None) == (dataset is None):
            raise Refused("Give a Run its data once: jr.Run(directory, state, dataset).")
        self._dataset = as_dataset(dataset if stream is None else stream)
        if (keep_best or patience) and evaluate is None:
            what = "keep_best" if keep_best else "patience"
            raise Refused(
                f"{what} needs an evaluation, and this run has none. Set data.eval (in Python: "
                "evaluate=)."
            )
        mode, settings = direction(best_metric, best_mode), as_settings(settings, strict)
        self._given = state
        self._directory = RunDirectory(directory)
        self._options = Options(
            steps=count("steps", steps),
            triggers=Triggers(
                count("every_steps", every_steps),
                None if every is None else seconds_or_auto(every, "every"),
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
            notice=names.checked(notice),
            notice_time=duration("notice_time", notice_time) or names.usual_seconds(notice),
            max_skipped_steps=count("max_skipped_steps", max_skipped_steps),
            on_spike=as_policy(on_spike),
            init_from=init_from,
            init_only=init_only,
            frozen=subtrees("frozen", frozen),
            on_step=on_step,
            early_stopping=EarlyStopping(
                count("patience", patience),
                abs(min_delta),
                best_metric,
                mode,
                settings.evaluation_data,
            ),
            tensorboard=tensorboard,
            tracker=tracker,
            tokens_per_example=count("tokens_per_example", tokens_per_example),
            flops_per_example=flops_per_example
            if callable(flops_per_example)
            else positive("flops_per_example", flops_per_example),
            peak_flops=positive("peak_flops", peak_flops),
            step_code=as_step_code(train_step),
            launched=time.time(),
            began=time.monotonic(),
        )
        self._attempts: Attempts | None = None
        self._closed = False

    def __enter__(self) -> "Run":
        if self._attempts is not None:
            raise RuntimeError("A Run is entered once. To resume, make a new one.")
        messages.show_by_default(hosts.is_first())
        peers.start()
        if isinstance(self._dataset, PipelineDataset):
            self._options = without_epochs(self._options)
        hosts.compile_alike()
        with contextlib.ExitStack() as cleanup:
            signals = cleanup.enter_context(Signals())
            cleanup.enter_context(
                listener.listening(self._options.notice, self._directory, signals.note_notice)
            )
            self._attempts = Attempts(
                self._directory, self._given, self._dataset, self._options, signals, cleanup
            )
            self._steps, self._given = self._attempts.steps(self._given), None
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
        if self._attempts is None or self._closed:
            raise RuntimeError("Loop over a Run inside its block: `with jr.Run(...) as run:`.")
        return self._steps

    @property
    def state(self) -> Tree:
        """The restored state once the block is entered. Assign each step's result to it."""
        return self._given if self._attempts is None else self._attempts.state.get()

    @state.setter
    def state(self, state: Tree) -> None:
        if self._attempts is None:
            self._given = state
        else:
            self._attempts.state.set(state)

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
        """Whether the current step is the last of its epoch."""
        return self._entered.at.ends_epoch

    @property
    def last_step(self) -> int | None:
        """The step at which the run will end. A pipeline's end is known only when it is reached."""
        return self._entered.last_step

    def log(self, **values: object) -> None:
        """Record scalars for this step, without waiting for the device.

        `loss` is checked when steps are run again, and averaged over each epoch, weighted by
        `loss_weight` (by default the step's examples). `skipped` marks a step that was not applied.
        """
        self._entered.log(values)

    def finish(self) -> None:
        """Save after this step, and end the run permanently.

        If only some of many hosts call it in the loop's body, all may make one more step first.
        """
        self._entered.finish()

    def batches(
        self, stream: Iterable[object] | PipelineDataset, name: str = ""
    ) -> Iterator[Batch]:
        """Another stream's or pipeline's batches on the devices, for `evaluate`.

        The run can stop between two batches. A `name` says that the metrics "name/..." come from
        this data, so `keep_best` keeps comparing them when other evaluation data changes.
        """
        if name and not set_names.is_name(name):
            raise Refused(f"An evaluation set must have {set_names.RULE}, not {name!r}.")
        return self._entered.batches(as_dataset(stream, self._dataset.source), name)

    @property
    def _entered(self) -> Loop:
        if self._attempts is None:
            raise RuntimeError("This Run has not been entered: use `with jr.Run(...) as run:`.")
        return self._attempts.loop


def log_as_they_are(run: Run, values: dict[str, jax.Array]) -> None:
    """`run.log` with no check and no copy, for scalars that nothing will donate."""
    run._entered.log(values, copy=False)


def rehearse(run: Run) -> rehearsal.Rehearsal:
    """Make the checks that entering `run` would make, and write nothing. For `train --check`."""
    return rehearsal.rehearse(run._directory.path, run._given, run._dataset, run._options)
