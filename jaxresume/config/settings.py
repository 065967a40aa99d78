"""Which config keys a resume compares, and how it treats a change to each."""

import os
from collections.abc import Mapping
from typing import Any

from jaxresume.config.schema import SECTIONS, Config
from jaxresume.run.resume.drift import Settings, as_json, covers, flatten

# Seed, shuffle, tail, batch size and the data's content are not here: `Run` compares them itself.
_COMPARED = (
    "task",
    "optimizer",
    "data.sequence_length",
    "data.packing",
    "train.epochs",
    "train.steps",
    "train.microbatch_size",
    "train.precision",
    "train.ema_decay",
    "train.fixed_reduction",
)
_LIMITS = ("train.epochs", "train.steps")
_DECAY = ("decay_steps", "final_learning_rate")
_SCHEDULE = ("learning_rate", "schedule", "warmup_steps", *_DECAY)


def optimizer_uses(key: str, own_optimizer: object) -> bool:
    """Whether `optimizer.KEY` has an effect, given the optimizer that the task may bring."""
    takes_the_schedule = not hasattr(own_optimizer, "update")
    return own_optimizer is None or key == "clip_norm" or (takes_the_schedule and key in _SCHEDULE)


def settings(
    config: Config,
    defaults: Mapping[str, Any],
    deterministic: bool = True,
    evaluation_data: str = "",
    own_optimizer: object = None,
) -> Settings:
    """`defaults` holds those of the task's and the optimizer's own arguments, by section."""
    written = flatten(config.model_dump())
    implied = flatten(defaults)
    values = {key: v for key, v in {**implied, **written}.items() if covers(_COMPARED, key)}
    values["task.name"] = os.path.basename(config.task.name)  # The file may move.
    for name, section in SECTIONS.items():
        implied |= {f"{name}.{key}": f.default for key, f in section.model_fields.items()}

    def is_free(key: str) -> bool:
        if key in _LIMITS:
            scheduled = optimizer_uses("schedule", own_optimizer)
            return not (scheduled and config.optimizer.follows_the_limit)
        section, _, name = key.partition(".")
        if section == "optimizer" and name in _DECAY and config.optimizer.schedule == "constant":
            return True
        return section == "optimizer" and not optimizer_uses(name, own_optimizer)

    return Settings(
        values,
        is_free=is_free,
        fixed=("data.sequence_length", "data.packing"),
        defaults=implied,
        same_on_any_device_count=config.train.fixed_reduction,
        evaluation_data=evaluation_data,
        deterministic=deterministic,
        config=as_json(config.model_dump(), "config"),
    )
