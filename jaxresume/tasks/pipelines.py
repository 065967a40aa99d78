"""A task's data that is a pipeline of batches, and the config keys that cannot apply to one."""

import grain
import jax

from jaxresume import hosts
from jaxresume.config.schema import Config
from jaxresume.config.settings import optimizer_uses
from jaxresume.data.pipelines import ends, kinds
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.training.task import Task, held_out


def as_pipeline(data: object, config: Config, rows: int | None = None) -> PipelineDataset | None:
    """Wrap `data` if it yields batches, and return None if it is a source of records.

    `rows` is the number of rows that the first batch should have.
    """
    is_batches = (
        _is_batched(data, config)
        if isinstance(data, grain.MapDataset)
        else kinds.is_sequential(data)
    )
    return PipelineDataset(data, rows) if is_batches else None


def _is_batched(data: grain.MapDataset, config: Config) -> bool:
    """Whether the elements of a `MapDataset` are batches, and not records."""
    # A call of `batch` does not prove it, since that is also how tokens are cut into records.
    size, wanted = kinds.grain_batch_size(data), config.data.batch_size
    if size and (ends.is_endless(data) or wanted in (size, size * hosts.count_in_launch())):
        latest = RunDirectory(config.run_dir).latest()
        # A run that began by treating these elements as records must keep doing so.
        return not (latest and latest.conditions.data.get("records") == len(data))
    if size or _looks_like_a_batch(data, wanted):
        log.warning(
            f"Each element of the task's MapDataset is taken for one record, and {wanted} of them "
            "(data.batch_size) make a batch. If they are batches already, add .to_iter_dataset()."
        )
    return False


def _looks_like_a_batch(data: grain.MapDataset, batch_size: int) -> bool:
    leaves = jax.tree.leaves(data[0]) if len(data) else []
    return {getattr(leaf, "shape", ())[:1] for leaf in leaves} == {(batch_size // hosts.count(),)}


def check_fit(task: Task, config: Config) -> None:
    """Refuse what a pipeline cannot give, and warn of the keys that have no effect on it."""
    trains, sets = isinstance(task.train, PipelineDataset), held_out(task).values()
    evaluated = [data for data in sets if isinstance(data, PipelineDataset)]
    evaluates_records = len(evaluated) < len(sets)
    has_a_stream = not trains or evaluates_records
    for name, is_lost in {
        "transform": trains and task.transform,
        "eval_transform": evaluated and not evaluates_records and task.eval_transform,
        "collate": not has_a_stream and task.collate,
    }.items():
        if is_lost:
            raise Refused(
                f"The task's {name} works on records, and its data is a pipeline of batches. "
                f"Remove the {name}, and do its work in the pipeline."
            )
    for key, is_unused in {"shuffle": trains, "tail": trains, "prefetch": not has_a_stream}.items():
        if is_unused and key in config.data.model_fields_set:
            log.warning(f"data.{key} has no effect: the task's pipeline decides that.")
    if any(ends.is_endless(data.pipeline) for data in evaluated):
        raise Refused(
            "The task's eval pipeline repeats without end, so an evaluation would never finish. "
            "Leave out its repeat, or limit it to some batches."
        )
    if trains and config.data.batch_ramp:
        raise Refused(
            "data.batch_ramp cannot change the batches of the task's own pipeline. Give the task "
            "a source of records, or leave out data.batch_ramp and change the size in the pipeline."
        )
    if trains:
        _require_limits(task, config)


def _require_limits(task: Task, config: Config) -> None:
    if (config.train.epochs or 1) > 1:
        raise Refused(
            f"train.epochs is {config.train.epochs}, but a pipeline is read once. Repeat the data "
            "inside it, as with jr.Epochs, and set train.steps, or train.epochs=1 to train to its "
            "end."
        )
    needs_length = optimizer_uses("schedule", task.optimizer) and config.optimizer.follows_the_limit
    if needs_length and config.train.steps is None:
        raise Refused(
            f"The {config.optimizer.schedule} schedule needs the run's length, and the length of "
            "a pipeline is not known. Set train.steps or optimizer.decay_steps."
        )
