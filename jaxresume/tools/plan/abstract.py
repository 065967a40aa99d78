"""A config's train step with the shapes of its arguments, and none of their values."""

import contextlib
import os
import tempfile
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import Config
from jaxresume.data.pytrees import count_rows
from jaxresume.data.stream import Stream
from jaxresume.errors import ReadFailed, Refused
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.storage import inputs
from jaxresume.tasks import init_from
from jaxresume.tasks.family import Family
from jaxresume.tasks.find import load_task
from jaxresume.training.program import Program
from jaxresume.training.step import State
from jaxresume.training.task import Task

# Any number of steps will do: it is only a constant in the learning rate's schedule.
_ANY_LENGTH = 1_000_000


@dataclass(frozen=True)
class AbstractStep:
    function: jax.stages.Wrapped
    state: State
    batch: Tree  # of `jax.ShapeDtypeStruct`s


def offline_shape(config: Config, family: Family) -> tuple[Config, str | None]:
    """Fill in the model's shape from `init_from`, with no network call.

    Returns the new config, and a note for the user if `init_from` could not be read.
    """
    name = config.init_from
    if not (name and family.shape_keys):
        return config, None
    if os.path.exists(inputs.expand(name)):
        with tempfile.TemporaryDirectory() as no_run:
            return init_from.with_shape(config.model_copy(update={"run_dir": no_run}), family), None
    if not inputs.needs_network(name) and family.read_shape and family.is_pretrained(name):
        try:
            return init_from.with_pretrained_shape(config, family), None
        except ReadFailed as error:
            raise Refused(
                f"The model's shape comes from {name}, and plan makes no network call to read it. "
                "Fetch its config.json first, with `hf download NAME config.json`."
            ) from error
    return config, f"{name} is not on this machine, so the model's shape comes from the config."


def offline_task(config: Config, family: Family) -> tuple[Task, str | None]:
    """Build the task with no network call. Also return a note on what was assumed, or None."""
    named = config.data.paths
    config = config.with_evaluation_on(None, {})
    if family.stand_in and not (named and all(os.path.exists(inputs.expand(x)) for x in named)):
        columns, assumption = family.stand_in(config)
        return load_task(config, family, columns), assumption
    if remote := [path for path in named if inputs.needs_network(path)]:
        raise Refused(
            f"This task's shapes come from its data, and plan makes no network call to read "
            f"{remote[0]}. Set data.train to a local sample of it."
        )
    with tempfile.TemporaryDirectory() as no_run:  # The real run_dir may be in a bucket.
        return load_task(config.model_copy(update={"run_dir": no_run}), family), None


def abstract_step(task: Task, config: Config, devices: list[jax.Device]) -> AbstractStep:
    program = Program(task, config, devices)
    size = max(config.data.batch_sizes)
    first = _first_batch(task, size)
    rows = count_rows(first)

    def described(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        # A pipeline's batch may be one host's share of the rows.
        shape = (len(leaf) * size // rows, *leaf.shape[1:]) if leaf.ndim else ()
        sharding = program.batch_sharding if leaf.ndim else None
        return jax.ShapeDtypeStruct(
            shape, jax.dtypes.canonicalize_dtype(leaf.dtype), sharding=sharding
        )

    step = program.train_step(config.train.steps or _ANY_LENGTH)
    return AbstractStep(step, program.abstract_state, jax.tree.map(described, first))


def _first_batch(task: Task, size: int) -> Tree:
    if isinstance(task.train, PipelineDataset):
        on_the_host = NamedSharding(Mesh(jax.devices("cpu")[:1], ("data",)), PartitionSpec())
        with contextlib.closing(task.train.one_pass(on_the_host)) as loader:
            return next(loader).batch
    # One record gives the shapes, unless `collate` computes them from a whole batch.
    rows = size if task.collate else 1
    stream = Stream(
        task.train, batch_size=rows, tail="carry", transform=task.transform, collate=task.collate
    )
    with contextlib.closing(iter(stream)) as batches:
        return next(batches)


def on_one_device(config: Config) -> Config:
    """Return the config without the settings that depend on the number of devices."""
    train = config.train.model_copy(update={"fixed_reduction": False})
    return config.model_copy(update={"train": train, "mesh": type(config.mesh)()})
