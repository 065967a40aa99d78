"""From a config to its task, with the data opened and the starting weights found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jaxresume.config import arguments
from jaxresume.config.load import load
from jaxresume.config.schema import Config
from jaxresume.config.settings import optimizer_uses
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.options import Tracker
from jaxresume.storage.files import PathLike
from jaxresume.tasks import init_from, own_code
from jaxresume.tasks.defaults import look_up, with_defaults, with_earlier_values
from jaxresume.tasks.find import find_family, load_task
from jaxresume.training import cooldown
from jaxresume.training.step import State
from jaxresume.training.task import Task, held_out


@dataclass(frozen=True)
class Job:
    """A checked config, and its task with the data opened."""

    config: Config
    task: Task
    task_defaults: dict[str, object]
    tracker: Tracker | None
    init_from: Callable[[State], State] | None


def prepare(source: PathLike | Mapping[str, object], overrides: Sequence[str]) -> Job:
    """Load a config, and prepare its job."""
    return prepare_loaded(load(source, overrides))


def prepare_loaded(config: Config) -> Job:
    """Open the task, and fill in the keys that come from the saved run or from `init_from`."""
    family = find_family(config.task.name)
    recorded = look_up(config)
    config = with_defaults(init_from.with_shape(config, family), family, recorded)
    task = load_task(config, family, recorded=recorded.data)
    _check_fit(task, config)
    config = with_earlier_values(config, recorded)
    if optimizer_uses("schedule", task.optimizer):
        config = cooldown.with_its_start(config, task)
    tracker = own_code.load(config.log.tracker, "tracker") if config.log.tracker else None
    defaults = arguments.defaults(family.make_task)
    return Job(config, task, defaults, tracker, init_from.for_run(config, family, task))


def _check_fit(task: Task, config: Config) -> None:
    if task.check:
        task.check(config)
    if config.eval.prompt is not None and task.sample is None:
        raise Refused(f"eval.prompt is set, but the task {config.task.name} cannot write text.")
    if not held_out(task) and config.eval.every_steps:
        log.warning("eval.every_steps is set, but there is no data.eval to evaluate on.")
    if config.optimizer.groups and task.optimizer is not None:
        raise Refused(
            f"optimizer.groups cannot apply, because the task {config.task.name} brings its own "
            "optimizer. Remove optimizer.groups or the task's optimizer, or make the groups in the "
            "task with optax.partition."
        )
    given = sorted(config.optimizer.model_fields_set)
    if unused := [f"optimizer.{key}" for key in given if not optimizer_uses(key, task.optimizer)]:
        keys = ", ".join(unused)
        log.warning(f"The task brings its own optimizer, so this has no effect: {keys}.")
