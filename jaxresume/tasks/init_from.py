"""What a task takes from `init_from`: the shape of its model, and its first weights."""

from collections.abc import Callable, Mapping

from jaxresume import dry_run, hosts
from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.reading import locate
from jaxresume.config.schema import Config
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.resume import init_from as checkpoints
from jaxresume.tasks import from_checkpoint, loaded, recorded, same_tokenizer
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.family import Family
from jaxresume.tasks.huggingface import gpt2, hub, llama
from jaxresume.training import lora
from jaxresume.training.step import State
from jaxresume.training.task import Task

# `--check` may call these. They use `Pretrained`, which then compares shapes and reads no weights.
_SAFE_IN_A_CHECK = (gpt2.load_weights, llama.load_weights)


def with_shape(config: Config, family: Family) -> Config:
    """Fill in the shape keys that the config omits: from `init_from`, or from the resumed run.

    A name on the Hub also gets its commit, which the attempt records with the config.
    """
    if config.init_from is None or not (family.shape_keys or family.takes_revisions):
        return config
    name, directory = config.init_from, RunDirectory(config.run_dir)
    resumes, latest = bool(directory.checkpoints.steps()), directory.latest()
    if not resumes:
        dry_run.require_at_hand(name)
    if family.takes_revisions:
        # A run that is stopped before its first checkpoint must start from the same weights again.
        if latest and hub.is_pin_of(earlier := latest.config.get("init_from") or "", name):
            name = earlier
        elif not resumes and family.is_pretrained(name):
            name = hub.pinned(name)
        config = config.model_copy(update={"init_from": name})
    if resumes and latest:
        return _filled_in(config, family, latest.config.get("task", {}))
    if resumes or (family.load_weights and family.is_pretrained(name)):
        return with_pretrained_shape(config, family)
    # Some keys, such as the number of heads, change no leaf's shape, so only this check sees them.
    return _filled_in(
        config, family, _require_agreement(config, _shape_of_checkpoint(name, family))
    )


def with_pretrained_shape(config: Config, family: Family) -> Config:
    """Fill in the shape keys from a pretrained `init_from`, without looking at any run."""
    if not (config.init_from and family.read_shape and family.is_pretrained(config.init_from)):
        return config
    return _filled_in(
        config, family, _require_agreement(config, family.read_shape(config.init_from))
    )


def for_run(config: Config, family: Family, task: Task) -> Callable[[State], State] | None:
    """The function that loads the first weights, for `Run`. Only a new run calls it."""
    name, load = config.init_from, family.load_weights
    if not name:
        return None

    def start(state: State) -> State:
        dry_run.require_at_hand(name)
        if not (load and hosts.together("look at init_from", lambda: family.is_pretrained(name))):
            hosts.together("check the kind of init_from", lambda: _require_readable(name, family))
            hosts.together(
                "compare the tokenizers",
                lambda: same_tokenizer.check(name, config.task.name, task.train),
            )
            return from_checkpoint.with_weights(state, name, config.train.lora)
        if dry_run.current() and load not in _SAFE_IN_A_CHECK:
            raise dry_run.CannotCheck("the family's own load_weights would read them all")
        data = TaskData(config.task.name, task.train, task.eval, task.eval_sets)
        base, adapters = lora.split(state["params"]) if config.train.lora else (state["params"], {})
        like = loaded.described(base)
        given = hosts.together(
            "load the pretrained weights", lambda: loaded.checked(load(name, base, data), like)
        )
        # This moves data between the hosts, so it must wait until all of them have loaded theirs.
        base = loaded.placed(given, like)
        log.info(f"starting from the weights of {name}")
        return {**state, "params": lora.join(base, adapters) if adapters else base}

    return start


def _require_readable(name: str, family: Family) -> None:
    """Refuse a pretrained model if the family has no `load_weights`."""
    if family.load_weights or not family.is_pretrained(name):
        return
    try:
        locate.steps(name)
    except Refused as error:
        raise Refused(
            f"{error} To start from a pretrained model, task.name must name a jr.Family with "
            "load_weights, as gpt and llama do."
        ) from error


def _shape_of_checkpoint(name: str, family: Family) -> Mapping[str, object]:
    _require_readable(name, family)
    path = checkpoints.newest(name)
    if not locate.is_ours(path):
        return {}  # Stock Orbax stores no settings.
    with checkpoints.damage_refused(path):
        keys = recorded.task_keys(manifest.read(path).run.conditions.settings)
    return {key: keys[key] for key in family.shape_keys if keys.get(key) is not None}


def _require_agreement(config: Config, shape: Mapping[str, object]) -> Mapping[str, object]:
    """Return `shape`, after refusing a config that gives one of its keys another value."""
    given = config.task.model_dump()
    if wrong := [key for key in shape if given.get(key, shape[key]) != shape[key]]:
        listed = ", ".join(f"task.{key} {shape[key]}, not {given[key]}" for key in wrong)
        raise Refused(f"{config.init_from} has {listed}. Leave those keys out of the config.")
    return shape


def _filled_in(config: Config, family: Family, shape: Mapping[str, object]) -> Config:
    task = {key: shape[key] for key in family.shape_keys if key in shape} | config.task.model_dump()
    return config.model_copy(update={"task": config.task.model_validate(task)})
