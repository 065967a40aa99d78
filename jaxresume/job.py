"""From a config to its task, with the data opened and the starting weights found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxresume import hosts
from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.reading import locate
from jaxresume.config.load import load
from jaxresume.config.schema import Config
from jaxresume.config.settings import optimizer_uses
from jaxresume.data.mixture import members_of
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.options import Tracker
from jaxresume.storage.files import PathLike
from jaxresume.tasks import gpt, gpt2, own_code
from jaxresume.tasks.find import load_task
from jaxresume.training import hardware
from jaxresume.training.step import State
from jaxresume.training.task import Task


@dataclass(frozen=True)
class Job:
    """A checked config, and its task with the data opened."""

    config: Config
    task: Task
    task_defaults: dict[str, Any]
    tracker: Tracker | None
    init_from: str | Callable[[State], State] | None


def prepare(source: PathLike | Mapping[str, Any], overrides: Sequence[str]) -> Job:
    config = _with_shape(load(source, overrides))
    task, defaults = load_task(config)
    _check_fit(task, config)
    tracker = own_code.load(config.log.tracker, "tracker") if config.log.tracker else None
    return Job(config, task, defaults, tracker, _init_from(config, task))


def _with_shape(config: Config) -> Config:
    """A GPT takes its shape from the one it starts from; on a resume, from the run itself."""
    if config.init_from is None or config.task.name != "gpt":
        return config
    directory = RunDirectory(config.run_dir)
    if directory.checkpoints.steps():
        latest = directory.latest()
        return (
            gpt2.with_shape(config, latest.config.get("task", {}))
            if latest
            else gpt2.with_shape(config)
        )
    if gpt2.starts_from_one(config):
        return gpt2.with_shape(config)
    try:
        settings = manifest.read(locate.newest(config.init_from)).run["conditions"]["settings"]
    except manifest.Damaged as damage:
        raise Refused(f"init_from {config.init_from} is damaged: {damage}.") from damage
    # No leaf's shape shows the number of heads, so nothing else would notice another.
    known = {key: value for key in gpt2.SHAPE if (value := settings.get(f"task.{key}"))}
    gpt2.require_shape(config, known)
    return gpt2.with_shape(config, known)


def _init_from(config: Config, task: Task) -> str | Callable[[State], State] | None:
    if not gpt2.starts_from_one(config):
        return config.init_from
    name, tokenizer = config.init_from or "", members_of(task.train)[0].tokenizer

    def pretrained(state: State) -> State:
        params = hosts.together(
            "load the pretrained weights",
            lambda: gpt2.load_weights(name, state["params"], tokenizer),
        )
        log.info(f"starting from the weights of {name}")
        return {**state, "params": params}

    return pretrained


def _check_fit(task: Task, config: Config) -> None:
    if config.eval.prompt is not None and task.sample is None:
        raise Refused(f"eval.prompt is set, but the task {config.task.name} cannot write text.")
    if config.eval.prompt is not None:
        gpt.check_prompt(task, config.eval.prompt)
    if config.task.name == "gpt" and (config.task.model_extra or {}).get("attention") == "cudnn":
        hardware.require_cudnn(config)
    if task.eval is None and config.eval.every_steps:
        log.warning("eval.every_steps is set, but there is no data.eval to evaluate on.")
    given = sorted(config.optimizer.model_fields_set)
    if unused := [f"optimizer.{key}" for key in given if not optimizer_uses(key, task.optimizer)]:
        keys = ", ".join(unused)
        log.warning(f"The task brings its own optimizer, so this has no effect: {keys}.")
