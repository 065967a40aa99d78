"""Evaluate a kept step in the same way as the trainer does."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxresume import eval_sets, messages
from jaxresume.config.schema import Config
from jaxresume.errors import Refused
from jaxresume.run.checkpoints import StepChoice
from jaxresume.run.directory.attempts import InferredAttempt
from jaxresume.run.directory.rows import Metrics
from jaxresume.run.resume import placement
from jaxresume.storage.files import PathLike
from jaxresume.tools.audit import surroundings
from jaxresume.tools.recorded_config import config_of, is_of_the_trainer
from jaxresume.tools.trying import model, new_data, task
from jaxresume.tools.trying.kept import KeptStep, fixed_keys_explained, is_given, require_allowed
from jaxresume.tools.trying.model import Built
from jaxresume.training import compilation_cache
from jaxresume.training.task import held_out

_DATA = ("data.eval", "eval.sets")
_NO_SETS = "eval.sets={}"
_ARITHMETIC = ("train.microbatch_size", "train.precision")
_READING = ("format", "bad_images", "prefetch", "readers", "reader_processes", "cache_limit")
_MAY_BE_GIVEN = (
    *("task", "mesh", "data.train", *_DATA, *_ARITHMETIC),
    *(f"data.{key}" for key in _READING),
)
_FOR_A_BARE_WORD = (
    "Name data with --data PATH, and put a glob in quotes. Name several sets as "
    "eval.sets.NAME=PATH."
)
_IF_MEMORY_RUNS_OUT = "Give a smaller train.microbatch_size, or use more devices."


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: Metrics
    history: Metrics | None = None  # this step's recorded metrics, unless other data was named
    warnings: list[str] = field(default_factory=list)


def checked_overrides(data: str | None, overrides: Sequence[str]) -> list[str]:
    """Check the overrides, and add those for `--data`, which replaces all evaluation data."""
    require_allowed(overrides, _MAY_BE_GIVEN, _FOR_A_BARE_WORD)
    if data is None:
        return list(overrides)
    if data in ("", "null"):
        raise Refused(f"--data {data!r} names nothing. Give the path of the evaluation data.")
    if is_given(overrides, "data.eval"):
        raise Refused("--data and data.eval both name the evaluation data. Give one of them.")
    return [f"data.eval={data}", _NO_SETS, *overrides]


@compilation_cache.enabled()
def evaluate(
    run: PathLike, step: StepChoice = "latest", overrides: Sequence[str] = ()
) -> Evaluated:
    """Evaluate on the devices that JAX has. This runs the task's code. Every host must call it."""

    def prepare(kept: KeptStep) -> Built:
        built = model.build(kept, _config(kept, overrides), overrides)
        if _NO_SETS in overrides:  # The task may bring sets of its own.
            named = {name: built.task.eval_sets[name] for name in built.config.eval.sets}
            built = replace(built, task=replace(built.task, eval_sets=named))
        if not held_out(built.task):
            raise Refused(f"There is no evaluation data for {run}. Name some with --data PATH.")
        new_data.check(built, overrides)
        return built

    with fixed_keys_explained(_MAY_BE_GIVEN), model.memory_explained(_IF_MEMORY_RUNS_OUT):
        built, state = model.load(run, step, prepare)
        with built.in_launch_folder():
            sets = eval_sets.open_sets(built.task, built.config)
            metrics = eval_sets.evaluate(sets, built.program, state)
    recorded = built.kept.evaluation
    history = recorded.metrics if recorded and not is_given(overrides, *_DATA) else None
    warnings = _warnings(built, overrides, metrics, history)
    return Evaluated(built.kept.saved.step, metrics, history, warnings)


def _config(kept: KeptStep, overrides: Sequence[str]) -> Config:
    config = kept.config(overrides)
    if is_given(overrides, *_DATA):
        return config
    if not (kept.evaluation or config.evaluation_data):
        # The run may have been given its evaluation data only after this step.
        latest = kept.directory.latest()
        if latest and not isinstance(latest, InferredAttempt) and is_of_the_trainer(latest):
            later = config_of(kept.directory, latest)
            config = config.with_evaluation_on(later.data.eval, later.eval.sets)
    for key, source in config.evaluation_data.items():
        if not task.is_there(source):
            raise Refused(
                f"The run's evaluation data {source} is gone. Say where it is now with {key}=PATH, "
                "or name other data with --data PATH."
            )
    return config


def _warnings(
    built: Built, overrides: Sequence[str], metrics: Metrics, history: Metrics | None
) -> list[str]:
    """Why these metrics differ, or may differ, from those that the run would record."""
    attempt, mesh = built.kept.attempt, placement.mesh_of(built.program.batch_sharding)
    doubt, _ = surroundings.doubt(attempt, built.config, mesh, built.task.train)
    if is_given(overrides, *_ARITHMETIC):
        doubt = f"{doubt} The microbatch size or the precision was overridden.".lstrip()
    if history is None:
        return [f"Rounding may differ from the run's. {doubt}"] if doubt else []
    # A newer version may give more metrics than the history has.
    if not (other := {name: x for name, x in history.items() if metrics.get(name, x) != x}):
        return []
    if task.changed_arguments(built.kept, built.config):
        cause = "The task has other arguments."
    elif doubt:
        cause = f"Rounding may differ. {doubt}"
    else:
        cause = "The evaluation data or the task's code has changed since then."
    return [f"The history has other figures for this step: {messages.metrics(other)}. {cause}"]
