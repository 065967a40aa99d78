"""Which config keys a resume compares, and how it treats a change to each."""

import os
from collections.abc import Mapping
from typing import Any

from jaxresume.config.schema import SECTIONS, Config
from jaxresume.run.drift import Settings, as_json, covers, flatten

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


def settings(
    config: Config,
    defaults: Mapping[str, Any],
    deterministic: bool = True,
    evaluation_data: str = "",
) -> Settings:
    """`defaults` holds those of the task's and the optimizer's own arguments, by section."""
    written = flatten(config.model_dump())
    implied = flatten(defaults)
    values = {key: v for key, v in {**implied, **written}.items() if covers(_COMPARED, key)}
    values["task.name"] = os.path.basename(config.task.name)  # The file may move.
    for name, section in SECTIONS.items():
        implied |= {f"{name}.{key}": f.default for key, f in section.model_fields.items()}
    return Settings(
        values,
        free=() if config.optimizer.follows_the_limit else _LIMITS,
        fixed=("data.sequence_length", "data.packing"),
        defaults=implied,
        same_on_any_device_count=config.train.fixed_reduction,
        evaluation_data=evaluation_data,
        deterministic=deterministic,
        config=as_json(config.model_dump(), "config"),
    )
