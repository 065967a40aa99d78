"""A job's evaluation sets: opening them, trying them before the first step, and evaluating."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from jaxresume import dry_run, hosts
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
from jaxresume.run.set_names import metric_of, set_of
from jaxresume.tasks.language_metrics import BITS_PER_BYTE, PERPLEXITY, LanguageMetrics
from jaxresume.training import evaluation
from jaxresume.training.program import Program
from jaxresume.training.step import State
from jaxresume.training.task import Task, held_out

Data = Stream | PipelineDataset


@dataclass(frozen=True)
class EvalSets:
    """A job's evaluation sets by name. The name of `data.eval` is "". False if there are none."""

    task: Task
    config: Config
    data: Mapping[str, Data]
    language: Mapping[str, LanguageMetrics]  # empty unless the task has a perplexity

    def __bool__(self) -> bool:
        return bool(self.data)


def open_sets(task: Task, config: Config) -> EvalSets:
    """The sets of a loaded task. This reads no batch, and makes no exchange between hosts."""
    sources = held_out(task)
    data = {name: _data(source, task, config) for name, source in sources.items()}
    keeps_tokens = task.eval_transform is None and task.collate is None
    language = {name: LanguageMetrics(x if keeps_tokens else None) for name, x in sources.items()}
    return EvalSets(task, config, data, language if task.perplexity else {})


def _data(source: object, task: Task, config: Config) -> Data:
    if isinstance(source, PipelineDataset):
        return source
    return Stream(
        source,
        batch_size=config.data.batch_size,
        epochs=1,
        shuffle=False,
        prefetch=config.data.prefetch,
        readers=config.data.readers,
        reader_processes=config.data.reader_processes,
        transform=task.eval_transform,
        collate=task.collate,
    )


def evaluate(sets: EvalSets, program: Program, state: State) -> Metrics:
    """The metrics of all sets, as the history gets them: None stands for one that is not finite.

    Every host must call it.
    """
    return as_numbers(measure(sets, program, state, functools.partial(_batches, sets, program)))


def measure(
    sets: EvalSets, program: Program, state: State, batches: Callable[[Data, str], Iterable[Batch]]
) -> dict[str, float]:
    """The metrics of all sets, as plain floats. `batches` gives the batches of one set."""
    metrics: dict[str, float] = {}
    for name, data in sets.data.items():
        one_pass = sets.language[name].evaluate if sets.language else evaluation.evaluate
        means = one_pass(program.eval_step, state, batches(data, name))
        for metric, value in means.items():
            if not name and (other := set_of(metric, sets.data)):
                raise Refused(
                    f"The task's metric {metric} would be taken for a metric of the evaluation set "
                    f"{other}. Give the set another name."
                )
            metrics[metric_of(name, metric)] = value
    return metrics


def _batches(sets: EvalSets, program: Program, data: Data, name: str) -> Iterator[Batch]:
    dataset = as_dataset(data, sets.task.train)
    with contextlib.closing(dataset.one_pass(program.batch_sharding)) as loader:
        while loaded := next(loader, None):
            yield loaded.batch


def try_out(sets: EvalSets, program: Program) -> str:
    """Read a batch of each set, and refuse a `checkpoint.best_metric` that none of them gives.

    This finds bad evaluation data before the first step, and not after the first epoch. Every host
    must call it. Returns a fingerprint of that metric's data, if early stopping needs one.
    """
    config, wanted = sets.config, sets.config.checkpoint.best_metric
    if any(isinstance(data, PipelineDataset) for data in sets.data.values()):
        # A pipeline's loader compiles a collective, which hangs without the setup that `Run` does.
        hosts.compile_alike()
        compiled.use_one_cache_or_none()
    first = {name: _first_batch(data, program) for name, data in sets.data.items()}
    if dry_run.current():  # A launch traces this only at its first evaluation.
        for batch, _ in first.values():
            program.metrics(batch)
    if not (sets and (config.checkpoint.keep_best or config.eval.patience)):
        return ""

    def metrics(name: str) -> list[str]:
        added = sets.language[name].names if sets.language else []
        return [metric_of(name, x) for x in (*program.metrics(first[name][0]), *added)]

    scored = set_of(wanted, sets.data)
    if scored not in first or wanted not in metrics(scored):
        names = [metric for name in first for metric in metrics(name)]
        raise Refused(f"Unknown checkpoint.best_metric {wanted!r}. {_hint(wanted, names)}")
    if not config.eval.patience:
        return ""
    if isinstance(sets.data[scored], PipelineDataset):
        return first[scored][1]
    return json.dumps(fingerprint(held_out(sets.task)[scored]))


def _first_batch(data: Data, program: Program) -> tuple[Batch, str]:
    """The batch and its digest."""
    loader = hosts.together(
        "start the evaluation data", lambda: as_dataset(data).one_pass(program.batch_sharding)
    )
    with contextlib.closing(loader):
        digest = loader.first_digest()
        return next(loader).batch, digest


def _hint(wanted: str, names: list[str]) -> str:
    if wanted.endswith(BITS_PER_BYTE) and wanted.replace(BITS_PER_BYTE, PERPLEXITY) in names:
        return (
            "The bytes of that data are not known. They are known only for text, and for a token "
            "store whose tokenizer is byte-level or has byte fallback. Use its loss instead."
        )
    if of_sets := [name for name in names if name.endswith(f"/{wanted}")]:
        return f"With no data.eval, name the set too: {', '.join(of_sets)}."
    name, slash, _ = wanted.partition("/")
    if slash and not any(x.startswith(f"{name}/") for x in names):
        return f"There is no evaluation set {name}. {suggest(wanted, names)}"
    return suggest(wanted, names)
