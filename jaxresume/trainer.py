"""From a config to a finished run."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from pydantic.main import IncEx

from jaxresume import eval_sets, finished, hosts, messages, profiling, supervised
from jaxresume.cluster import connect
from jaxresume.config.load import load
from jaxresume.config.schema import Config
from jaxresume.config.settings import optimizer_uses, run_keywords, settings
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.stream import Stream
from jaxresume.job import Job, prepare_loaded
from jaxresume.messages import log
from jaxresume.run.control.notices import listener
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.loader import Batch
from jaxresume.run.options import Progress
from jaxresume.run.resume.drift import Settings, flatten
from jaxresume.run.resume.factory import KnownState
from jaxresume.run.run import Run, log_as_they_are
from jaxresume.run.tracking import tensorboard
from jaxresume.storage import files
from jaxresume.storage.files import PathLike
from jaxresume.training import compilation_cache, hardware, optimizer
from jaxresume.training.program import Program
from jaxresume.training.step import State
from jaxresume.training.step_code import TrainerCode
from jaxresume.training.task import Task, held_out


@dataclass(frozen=True)
class Result:
    """A finished run, as `train` returns it.

    Attributes:
        step: The last step.
        state: The training state, with `params`, `model_state` and `optimizer` among its keys.
        model: The task's model in float32, ready for inference. It has the averaged weights, if
            the run keeps any.
        sample: The task's answer to `eval.prompt`, or None if there is no prompt.

    Example:
        >>> logits = jr.train("config.yaml").model(images)
    """

    step: int
    state: State = field(repr=False)
    model: Any = field(repr=False)
    sample: str | None


@compilation_cache.enabled()
def train(
    config: PathLike | Mapping[str, object],
    overrides: Sequence[str] = (),
    *,
    allow_change: Iterable[str] = (),
    on_step: Callable[[Progress], None] | None = None,
) -> Result:
    """Start or resume the run that a config describes, and train it to its end.

    Args:
        config: The path of a YAML file, or a mapping with the same keys.
        overrides: Texts such as `"train.epochs=5"`, which take precedence over the config.
        allow_change: Keys whose values may differ from those in the saved run.
        on_step: Called with the `Progress` of each step, once the device has finished it.

    Returns:
        The `Result`. For a run that had finished already, it comes from the last checkpoint.

    Raises:
        Preempted: A signal, a notice or `train.max_time` stopped the run. Call again to resume.
        Refused: The config or the data cannot be used, or does not fit the saved run.
        SaveFailed: A checkpoint could not be written.
        ReadFailed: A file could not be read.

    Example:
        >>> result = jr.train("configs/demo.yaml", ["train.steps=100"])
    """
    began = supervised.start_time()
    hardware.pin_cpu_threads(config, overrides)
    connect()
    messages.show_by_default(hosts.is_first())
    with contextlib.ExitStack() as starting:

        def prepare() -> Job:
            loaded = load(config, overrides)
            starting.enter_context(listener.before_the_run(loaded.train.notice))
            return prepare_loaded(loaded)

        job = hosts.together("prepare the job", prepare)
        training = set_up(job, began, allow_change, on_step)
    hardware.warn_of_an_unused_gpu()
    advice = hardware.memory_advice(job.config, jax.device_count(), job.task.memory_advice)
    with hardware.memory_explained(advice), training.run as run:
        warn_of_the_schedule(job, run.last_step)
        steps_made = sum(1 for _ in training.steps())
    if not steps_made and hosts.is_first():
        finished.point_to_eval(job.config, job.task, run.step)
    # Only the cycle collector frees a `Run`, and the next call may need the devices' memory sooner.
    state, run.state = run.state, None
    model, prompt = training.program.model(state), job.config.eval.prompt
    sample = job.task.sample(model, prompt) if job.task.sample and prompt is not None else None
    return Result(run.step, state, model, sample)


@dataclass(frozen=True)
class Training:
    """A job's compiled program and its `Run`, which is not entered yet. `set_up` makes one."""

    config: Config
    program: Program
    run: Run

    def steps(self) -> Iterator[tuple[Batch, dict[str, jax.Array]]]:
        """Take each step, and give its batch and its metrics."""
        run = self.run
        with contextlib.closing(_profile_window(self.config)) as profile:
            for batch in run:
                profile.before(run.step, run.state)
                # The last step is read at every step, because a recovery can make the run shorter.
                # With a pipeline it may be unknown, but then the schedule does not depend on it.
                train_step = self.program.train_step(run.last_step or 1)
                run.state, metrics = train_step(run.state, batch)
                log_as_they_are(run, metrics)
                yield batch, metrics


def set_up(
    job: Job,
    began: float,
    allow_change: Iterable[str] = (),
    on_step: Callable[[Progress], None] | None = None,
) -> Training:
    """Build the job's program and its `Run`. This is a collective: every host must call it."""
    config, task, limit = job.config, job.task, job.config.train.max_time
    if hosts.count() > 1:
        _require_same_job(config, task)
    program = Program(task, config, jax.devices())
    for line in program.groups.summary() if program.groups else ():
        log.info(line)
    sets = hosts.together("open the evaluation data", lambda: eval_sets.open_sets(task, config))
    scored_on = eval_sets.try_out(sets, program)

    def evaluate(state: State) -> Mapping[str, float]:
        return eval_sets.measure(sets, program, state, run.batches)

    defaults = {"task": job.task_defaults, "optimizer": optimizer.defaults(config.optimizer)}
    deterministic = hardware.is_deterministic(config, jax.default_backend())
    compared = settings(config, defaults, deterministic, scored_on, task.optimizer)
    if isinstance(task.train, PipelineDataset):
        compared = _with_seed(compared, config.seed)
    initial = job.init_from
    run = Run(
        config.run_dir,
        KnownState(program.initial_state, program.abstract_state, program.compile_train_step),
        training_data(task, config),
        **run_keywords(config),
        settings=replace(compared, evaluation_sources=[*held_out(task).values()]),
        allow_change=allow_change,
        train_step=TrainerCode(program, task, config),
        batch_sharding=program.batch_sharding,
        evaluate=evaluate if sets else None,
        max_time=limit and max(1e-3, limit - (time.monotonic() - began)),
        frozen=program.frozen,
        init_from=initial and (lambda state: program.with_new_optimizer(initial(state))),
        on_step=on_step,
        tracker=job.tracker,
        tokens_per_example=task.tokens_per_example,
        flops_per_example=program.flops_per_example,
    )
    return Training(config, program, run)


def warn_of_the_schedule(job: Job, last_step: int | None) -> None:
    """Warn of a schedule that works, but is probably not what the user meant."""
    if optimizer_uses("schedule", job.task.optimizer):
        optimizer.warn_of_a_rising_decay(job.config.optimizer)
        optimizer.warn_of_a_short_cooldown(job.config.optimizer, last_step)


def _profile_window(config: Config) -> profiling.Window:
    first = config.log.profile_at if hosts.is_first() else None
    steps = range(first, first + config.log.profile_steps) if first else range(0)
    return profiling.Window(steps, files.resolve(config.run_dir) / tensorboard.FOLDER)


def _require_same_job(config: Config, task: Task) -> None:
    """Refuse hosts whose configs or evaluation data differ. `Run` compares the rest."""
    may_differ: dict[str, IncEx | bool] = {
        "run_dir": True,
        "task": {"name"},
        "train": {"notice", "notice_time"},
        "data": {"train", "eval", "prefetch", "readers", "reader_processes", "cache_limit"},
        "eval": {"sets"},
    }
    evaluated = hosts.together(
        "fingerprint the evaluation data",
        lambda: {
            f"the evaluation set {name}" if name else "the evaluation data": (
                "a pipeline" if isinstance(data, PipelineDataset) else fingerprint(data)
            )
            for name, data in held_out(task).items()
        },
    )
    shared = flatten(config.model_dump(exclude=may_differ))
    hosts.require_same("the config", shared | evaluated)


def _with_seed(compared: Settings, seed: int) -> Settings:
    """Add the seed to the settings that may never change, for a run on a pipeline."""
    # A `Stream` compares the seed itself. A pipeline does not, yet the seed decides dropout.
    values = {**compared.values, "seed": seed}
    return replace(compared, values=values, fixed=[*compared.fixed, "seed"])


def training_data(task: Task, config: Config) -> Stream | PipelineDataset:
    if isinstance(task.train, PipelineDataset):
        return task.train
    return Stream(
        task.train,
        batch_size=config.data.batch_size,
        batch_ramp=config.data.batch_ramp,
        seed=config.seed,
        epochs=config.train.epochs,
        shuffle=config.data.shuffle,
        tail=config.data.tail,
        prefetch=config.data.prefetch,
        readers=config.data.readers,
        reader_processes=config.data.reader_processes,
        transform=task.transform,
        collate=task.collate,
    )
