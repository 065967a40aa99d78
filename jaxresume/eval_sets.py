"""A job's evaluation sets: opening them, trying them before the first step, and evaluating."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from jaxresume import hosts
from jaxresume.config.schema import Config
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.stream import Stream
from jaxresume.errors import Refused, suggest
from jaxresume.run.datasets.choice import as_dataset
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.directory.rows import Metrics
from jaxresume.run.placing import Batch
from jaxresume.run.resume import compiled
from jaxresume.run.scalars import as_numbers
from jaxresume.training import evaluation
from jaxresume.training.program import Program
from jaxresume.training.step import State
from jaxresume.training.task import Task

Data = Stream | PipelineDataset


@dataclass(frozen=True)
class EvalSets:
    """What a job evaluates on. It is false if there is nothing."""

    task: Task
    config: Config
    data: Mapping[str, Data]  # by name; that of `data.eval` is ""

    def __bool__(self) -> bool:
        return bool(self.data)


def open_sets(task: Task, config: Config) -> EvalSets:
    """The sets of a loaded task. This reads no batch, and makes no exchange between hosts."""
    if task.eval is None:
        return EvalSets(task, config, {})
    if isinstance(task.eval, PipelineDataset):
        return EvalSets(task, config, {"": task.eval})
    stream = Stream(
        task.eval,
        batch_size=config.data.batch_size,
        epochs=1,
        shuffle=False,
        prefetch=config.data.prefetch,
        readers=config.data.readers,
        reader_processes=config.data.reader_processes,
        transform=task.eval_transform,
        collate=task.collate,
    )
    return EvalSets(task, config, {"": stream})


def evaluate(sets: EvalSets, program: Program, state: State) -> Metrics:
    """The metrics of all sets, as the history gets them: None stands for one that is not finite.

    Every host must call it.
    """
    return as_numbers(measure(sets, program, state, functools.partial(_batches, sets, program)))


def measure(
    sets: EvalSets, program: Program, state: State, batches: Callable[[Data], Iterable[Batch]]
) -> dict[str, float]:
    """As `evaluate`, for a `Run`: its `batches` hear a stop, and it makes the history's values."""
    metrics: dict[str, float] = {}
    for data in sets.data.values():
        metrics |= evaluation.evaluate(program.eval_step, state, batches(data))
    return metrics


def _batches(sets: EvalSets, program: Program, data: Data) -> Iterator[Batch]:
    dataset = as_dataset(data, sets.task.train)
    with contextlib.closing(dataset.one_pass(program.batch_sharding)) as loader:
        while loaded := next(loader, None):
            yield loaded.batch


def try_out(sets: EvalSets, program: Program) -> str:
    """Read a batch of each set, and refuse a `checkpoint.best_metric` that none of them gives.

    What is wrong with this data should not wait until the first epoch has ended. Returns what early
    stopping knows the data by. Every host must call it.
    """
    if not sets:
        return ""
    config, data = sets.config, sets.data[""]
    if isinstance(data, PipelineDataset):
        # Its loader compiles an exchange, which would hang without what a `Run` does first.
        hosts.compile_alike()
        compiled.use_one_cache_or_none()
    loader = hosts.together(
        "start the evaluation data", lambda: as_dataset(data).one_pass(program.batch_sharding)
    )
    with contextlib.closing(loader):
        digest = loader.first_digest()
        batch = next(loader).batch
    wanted = config.checkpoint.best_metric
    if (config.checkpoint.keep_best or config.eval.patience) and wanted not in (
        names := program.metrics(batch)
    ):
        raise Refused(f"Unknown checkpoint.best_metric {wanted!r}. {suggest(wanted, names)}")
    if not config.eval.patience:
        return ""
    return json.dumps(fingerprint(sets.task.eval)) if isinstance(data, Stream) else digest
