"""A config's train step with the shapes of its arguments, and none of their values."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import jax

from jaxresume.config.schema import Config
from jaxresume.data.stream import Stream
from jaxresume.errors import Refused
from jaxresume.storage import bucket
from jaxresume.tasks import gpt
from jaxresume.tasks.find import load_task
from jaxresume.training.program import Program
from jaxresume.training.task import Task

# The length of the run is only a constant in the schedule.
_ANY_LENGTH = 1_000_000


@dataclass(frozen=True)
class AbstractStep:
    function: Any
    state: Any
    batch: dict[str, jax.ShapeDtypeStruct]


def _stands_in(config: Config) -> bool:
    named = config.data.paths
    return config.task.name == "gpt" and not (named and all(map(os.path.exists, named)))


def assumption(config: Config) -> str | None:
    if not _stands_in(config) or (config.task.model_extra or {}).get("vocab_size"):
        return None
    return "The data was not read, so this is for 256 tokens. For more, set task.vocab_size."


def offline_task(config: Config) -> Task:
    """The task, from no data but what is on this machine."""
    named = config.data.paths
    data = config.data.model_copy(update={"eval": None})
    config = config.model_copy(update={"data": data})
    if _stands_in(config):
        return load_task(config, gpt.stand_in_data(data))[0]
    if remote := next(filter(bucket.holds, named), None):
        raise Refused(
            f"This task's shapes come from its data, and plan makes no network call to read "
            f"{remote}. Set data.train to a local sample of it."
        )
    return load_task(config)[0]


def abstract_step(task: Task, config: Config, devices: list[Any]) -> AbstractStep:
    program = Program(task, config, devices)
    with contextlib.closing(
        iter(Stream(task.train, batch_size=1, transform=task.transform))
    ) as one:
        batch = {
            key: jax.ShapeDtypeStruct(
                (config.data.batch_size, *row.shape[1:]),
                jax.dtypes.canonicalize_dtype(row.dtype),
                sharding=program.batch_sharding,
            )
            for key, row in next(one).items()
        }
    step = program.train_step(config.train.steps or _ANY_LENGTH)
    return AbstractStep(step, program.abstract_state, batch)


def on_one_device(config: Config) -> Config:
    train = config.train.model_copy(update={"fixed_reduction": False})
    return config.model_copy(update={"train": train, "mesh": type(config.mesh)()})
