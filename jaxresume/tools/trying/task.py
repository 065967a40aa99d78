"""The task of a kept step, also when the data that it was trained on is gone."""

import numpy as np

from jaxresume.config.schema import Config
from jaxresume.config.value_types import Source
from jaxresume.data import fingerprint
from jaxresume.data.mixture import Mixture
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.tasks.find import find_family, takes_data
from jaxresume.tools import recorded_config
from jaxresume.tools.trying.kept import KeptStep
from jaxresume.training.task import Task

# Keys that the training data decides if the config omits them. Each is a weight's first axis.
_SHOWN_BY_WEIGHTS = {
    "gpt": {"vocab_size": "params/tokens/embedding", "context": "params/positions/embedding"},
    "llama": {"vocab_size": "params/embed_tokens/embedding"},
}
_SAY_WHERE = "If it has moved, say where it is now with data.train=PATH."


def open_task(kept: KeptStep, config: Config, needs_training_data: bool) -> Task:
    """Open the task, with other data in place of training data that is gone. This runs its code."""
    try:
        family = find_family(config.task.name)
    except Refused as error:
        raise Refused(
            f"{error} If the task has moved, say where it is now with task.name=FILE:FUNCTION."
        ) from error
    if changed := changed_arguments(kept, config):
        log.warning(f"The task's arguments differ from the run's: {', '.join(changed)}.")
    config, stand_in = _with_sizes(config, kept), None
    gone = [path for path in config.data.paths if not recorded_config.is_there(path)]
    reads_data = takes_data(family.make_task)
    if gone and not needs_training_data:
        stand_in = _other_data(kept, config)
        if stand_in is None and family.stand_in:
            stand_in, _ = family.stand_in(config)
        if stand_in is None and reads_data:
            raise Refused(f"The task needs its training data, and {gone[0]} is gone. {_SAY_WHERE}")
        if reads_data:
            log.warning(
                f"The training data {gone[0]} is gone, so nothing is checked against it or taken "
                f"from it, such as its tokenizer. {_SAY_WHERE}"
            )
        stand_in = stand_in or {"unread": np.zeros(1, np.int32)}
    _, task = recorded_config.open_task(config, kept.attempt, stand_in)
    if reads_data and not gone:
        _warn_of_other_training_data(kept, task)
    if task.check:
        without_prompt = config.eval.model_copy(update={"prompt": None})
        task.check(config.model_copy(update={"eval": without_prompt}))
    return task


def changed_arguments(kept: KeptStep, config: Config) -> list[str]:
    """The task's arguments that differ from the run's, each in the form `task.heads 2 -> 4`."""
    before, now = kept.attempt.config["task"], config.task.model_dump(mode="json")
    recorded = kept.attempt.conditions.settings  # It has the defaults as well.
    return [
        f"task.{key} {earlier} -> {value}"
        for key, value in now.items()
        if key != "name"
        and (earlier := before.get(key, recorded.get(f"task.{key}"))) not in (None, value)
    ]


def is_there(source: Source) -> bool:
    paths = source.values() if isinstance(source, dict) else [source]
    return all(map(recorded_config.is_there, paths))


def sizes_of_weights(config: Config, kept: KeptStep) -> dict[str, int]:
    """The keys of a built-in task that the checkpoint's shapes show."""
    shown, leaves = _SHOWN_BY_WEIGHTS.get(config.task.name, {}), kept.saved.leaves
    return {key: leaves[weight].shape[0] for key, weight in shown.items() if weight in leaves}


def _with_sizes(config: Config, kept: KeptStep) -> Config:
    task = config.task.model_dump()
    for key, size in sizes_of_weights(config, kept).items():
        if task.get(key) is None:
            task[key] = size
    return config.model_copy(update={"task": config.task.model_validate(task)})


def _other_data(kept: KeptStep, config: Config) -> object:
    """Data that can replace the training data: what is left of a mixture, or evaluation data."""
    if left := {name: x for name, x in config.data.mixture.items() if is_there(x.path)}:
        formats = {name: x.format for name, x in left.items() if x.format}
        return Mixture({name: x.path for name, x in left.items()}, dict.fromkeys(left, 1), formats)
    sources = (source for one in (kept.config(), config) for source in one.evaluation_data.values())
    return next(filter(is_there, sources), None)


def _warn_of_other_training_data(kept: KeptStep, task: Task) -> None:
    recorded = kept.attempt.conditions
    if recorded.is_pipeline or isinstance(task.train, PipelineDataset):
        return
    if how := fingerprint.difference(recorded.data, fingerprint.fingerprint(task.train)):
        log.warning(
            f"The training data is not what the run read: {how}. What the task takes from it, such "
            f"as its tokenizer, may be wrong. {_SAY_WHERE}"
        )
