"""What a task takes from `init_from`: the shape of its model, and pretrained weights."""

from collections.abc import Callable, Mapping

from jaxresume import hosts
from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.reading import locate
from jaxresume.config.schema import Config
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.family import Family
from jaxresume.training.step import State
from jaxresume.training.task import Task


def with_shape(config: Config, family: Family) -> Config:
    """Fill in the shape keys that the config omits: from `init_from`, or from the resumed run."""
    if config.init_from is None or not family.shape_keys:
        return config
    directory = RunDirectory(config.run_dir)
    resumes = bool(directory.checkpoints.steps())
    if resumes and (latest := directory.latest()):
        return _filled_in(config, family, latest.config.get("task", {}))
    if resumes or (family.load_weights and family.is_pretrained(config.init_from)):
        return with_pretrained_shape(config, family)
    try:
        settings = manifest.read(locate.newest(config.init_from)).run.conditions.settings
    except manifest.Damaged as damage:
        raise Refused(f"init_from {config.init_from} is damaged: {damage}.") from damage
    # Some keys, such as the number of heads, show in no leaf's shape. Only this check sees them.
    shape = {key: x for key in family.shape_keys if (x := settings.get(f"task.{key}")) is not None}
    return _filled_in(config, family, _agreed(config, shape))


def with_pretrained_shape(config: Config, family: Family) -> Config:
    """Like `with_shape`, but it looks at no run."""
    if not (config.init_from and family.read_shape and family.is_pretrained(config.init_from)):
        return config
    return _filled_in(config, family, _agreed(config, family.read_shape(config.init_from)))


def for_run(config: Config, family: Family, task: Task) -> str | Callable[[State], State] | None:
    """`Run`'s `init_from`: a checkpoint's path, or a function that loads pretrained weights."""
    name, load = config.init_from, family.load_weights
    if not (name and load and family.is_pretrained(name)):
        return name
    data = TaskData(config.task.name, task.train, task.eval)

    def pretrained(state: State) -> State:
        params = hosts.together(
            "load the pretrained weights", lambda: load(name, state["params"], data)
        )
        log.info(f"starting from the weights of {name}")
        return {**state, "params": params}

    return pretrained


def _agreed(config: Config, shape: Mapping[str, object]) -> Mapping[str, object]:
    given = config.task.model_dump()
    if wrong := [key for key in shape if given.get(key, shape[key]) != shape[key]]:
        listed = ", ".join(f"task.{key} {shape[key]}, not {given[key]}" for key in wrong)
        raise Refused(f"{config.init_from} has {listed}. Leave those keys out.")
    return shape


def _filled_in(config: Config, family: Family, shape: Mapping[str, object]) -> Config:
    task = {key: shape[key] for key in family.shape_keys if key in shape} | config.task.model_dump()
    return config.model_copy(update={"task": config.task.model_validate(task)})
