"""From `task.name` to a `Task` with its data."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping

from jaxresume.config import arguments
from jaxresume.config.schema import Config, DataConfig
from jaxresume.data.array_trees import for_transform
from jaxresume.data.files import DEFAULT_SEQUENCE_LENGTH, open_source
from jaxresume.data.fingerprint import Fingerprint
from jaxresume.data.images import classes
from jaxresume.data.mixture import Mixed, Mixture, members_of
from jaxresume.data.overlap import warn_of_shared_files
from jaxresume.data.pipelines import kinds
from jaxresume.data.readings import began_on_bytes
from jaxresume.data.sources import Columns, Source, narrowed
from jaxresume.data.tokens.store import held_out_part
from jaxresume.data.unused import warn_of_unused_options
from jaxresume.errors import Refused, suggest
from jaxresume.messages import log
from jaxresume.run import set_names
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.storage import cache
from jaxresume.tasks import gpt, llama, mlp, own_code, pipelines, resnet
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.family import Family
from jaxresume.training.task import Task, held_out

BUILT_IN = {
    "gpt": gpt.FAMILY,
    "llama": llama.FAMILY,
    "mlp": Family(mlp.make_task),
    "resnet": Family(resnet.make_task),
}
_NO_DATA = "data.train is missing from the config, and the task brings no data of its own."


def find_family(name: str) -> Family:
    """The family that `task.name` names. For a task of the user's own, this runs their code."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        hint = "" if name.endswith(".py") else f"{suggest(name, BUILT_IN)} "
        if hint and name.lower().startswith(("qwen", "mistral")):
            hint = "Qwen 2, Qwen 3 and Mistral are task.name=llama, with init_from for the shape. "
        raise Refused(
            f"Unknown task {name!r}. {hint}A task of your own is named my_file.py:make_task "
            "or package.module:function."
        )
    found = own_code.load(name, "task", also=Family)
    family = found if isinstance(found, Family) else Family(found)
    _require_known_shape_keys(name, family)
    return family


def _require_known_shape_keys(name: str, family: Family) -> None:
    known = inspect.signature(family.make_task).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in known.values())
    for key in family.shape_keys:
        if key not in known and not takes_any:
            raise Refused(
                f"The shape_keys of {name} have {key!r}, which is not an argument of its "
                f"make_task. {suggest(key, known)}"
            )


def task_arguments(config: Config, family: Family) -> dict[str, object]:
    """The keys under `task`, checked against the task's function."""
    supplied = ["data"] if takes_data(family.make_task) else []
    given = {**family.new_run_defaults, **(config.task.model_extra or {})}
    return arguments.bind(family.make_task, given, "task", supplied=supplied)


def load_task(
    config: Config, family: Family, stand_in: object = None, recorded: Fingerprint | None = None
) -> Task:
    """The task, with `train`, `eval` and `eval_sets` opened as sources.

    `stand_in` replaces `data.train`. `recorded` is a saved run's fingerprint of its data.
    """
    name, make = config.task.name, family.make_task
    options = task_arguments(config, family)
    wants_tokens = family.reads_tokens or "sequence_length" in config.data.model_fields_set
    opener = _Opener(config.data, wants_tokens)
    train = opener.open(stand_in or _training_data(config), recorded)
    main = opener.open_held_out(config.data.eval, train)
    sets = {name: opener.open_set(name, given, train) for name, given in config.eval.sets.items()}
    if takes_data(make):
        if train is None:
            raise Refused(_NO_DATA)
        options["data"] = TaskData(name, train, main, sets)
    with cache.limited_to(config.data.cache_limit):
        task = make(**options)
    if not isinstance(task, Task):
        raise Refused(f"{name} returned a {type(task).__name__}. It must return a jr.Task.")
    _require_named_sets(name, task.eval_sets)
    task = _with_records(task, config.data.batch_size)
    if train is not None and kinds.is_sequential(task.train):
        log.warning("The task's own pipeline is not used, because data.train is set.")
    batches = None if train else pipelines.as_pipeline(task.train, config, config.data.batch_size)
    eval_batches = None if main else pipelines.as_pipeline(task.eval, config)
    if train is None and batches is None:
        train = opener.open(task.train, recorded)
    if eval_batches is None:
        main = opener.open_held_out(task.eval if main is None else main, train)
    if train is None and batches is None:
        raise Refused(_NO_DATA)
    every_set = {
        name: pipelines.as_pipeline(given, config) or opener.open_set(name, given, train)
        for name, given in {**task.eval_sets, **sets}.items()
    }
    task = dataclasses.replace(
        task, train=batches or train, eval=eval_batches or main, eval_sets=every_set
    )
    for source in held_out(task).values():
        if isinstance(source, Mixed):
            raise Refused(
                "Evaluation data cannot be a mixture, because an evaluation reads every record "
                "once. List the sources under eval.sets instead."
            )
        if task.eval_transform is None and task.collate is None:
            _require_32_bits(source)
    if task.transform is None and task.collate is None:
        _require_32_bits(train)
    pipelines.check_fit(task, config)
    if stand_in is None:
        _warn_of_unused_keys(task, config.data)
        for source in held_out(task).values():
            warn_of_shared_files(train, source)
    return task


def _require_named_sets(task: str, sets: object) -> None:
    if not isinstance(sets, Mapping) or not all(map(set_names.is_name, sets)):
        raise Refused(f"The eval_sets of {task} must be a dict that gives each {set_names.RULE}.")


def _warn_of_unused_keys(task: Task, data: DataConfig) -> None:
    is_default_length = data.sequence_length == DEFAULT_SEQUENCE_LENGTH
    sources = [task.train, *held_out(task).values()]
    warn_of_unused_options(
        [x for x in sources if not isinstance(x, PipelineDataset | None)],
        prefix="data.",
        sequence_length=None if is_default_length else data.sequence_length,
        packing=data.packing if "packing" in data.model_fields_set else None,
        format=data.format,
        readers=data.readers,
        reader_processes=data.reader_processes,
        has_transform=task.transform is not None or task.eval_transform is not None,
    )
    if not any(map(classes.folders_in, sources)):
        for key in ("image_size", "bad_images"):
            if getattr(data, key) != DataConfig.model_fields[key].default:
                log.warning(f"data.{key} has no effect: this data is not a folder of images.")


def _with_records(task: Task, batch_size: int) -> Task:
    """Interpret the task's lists and tuples of arrays as a `Stream` with a transform would."""
    if task.transform:
        task = dataclasses.replace(task, train=for_transform(task.train, batch_size))
    if task.eval_transform:
        sets = {name: for_transform(x, batch_size) for name, x in task.eval_sets.items()}
        task = dataclasses.replace(task, eval=for_transform(task.eval, batch_size), eval_sets=sets)
    return task


def _training_data(config: Config) -> object:
    if members := config.data.mixture:
        return Mixture(
            {name: member.path for name, member in members.items()},
            {name: member.weight for name, member in members.items()},
            {name: member.format for name, member in members.items() if member.format},
        )
    return config.data.train


@dataclasses.dataclass(frozen=True)
class _Opener:
    """Opens data with the options of a config."""

    data: DataConfig
    wants_tokens: bool

    def open(self, source: object, recorded: Fingerprint | None = None) -> Source | None:
        if source is None:
            return None
        data = self.data
        with cache.limited_to(data.cache_limit):
            return open_source(
                source,
                data.sequence_length,
                data.packing,
                data.format,
                wants_tokens=self.wants_tokens,
                image_size=data.image_size,
                bad_images=data.bad_images,
                recorded=recorded,
            )

    def open_held_out(self, source: object, train: Source | None) -> Source | None:
        """Open evaluation data in the same format as `train`, which an older run may have fixed."""
        if isinstance(source, str | os.PathLike):
            source = held_out_part(os.fspath(source))
        data, wants_tokens = self.data, self.wants_tokens
        if stored := [member for member in members_of(train) if isinstance(member, Columns)]:
            wants_tokens &= any("tokens" in member.stored for member in stored)
        if data.format == "auto" and began_on_bytes(train):
            data = data.model_copy(update={"format": "bytes"})
        return classes.numbered_like(_Opener(data, wants_tokens).open(source), train)

    def open_set(self, name: str, source: object, train: Source | None) -> Source:
        try:
            opened = self.open_held_out(source, train)
        except Refused as error:
            error.args = (f"eval.sets.{name}: {error}",)  # `--check` needs the same error type.
            raise
        if opened is None:
            raise Refused(f"The task's evaluation set {name} is None. Give it data, or remove it.")
        return opened


def _require_32_bits(data: object) -> None:
    """Refuse 64-bit values that do not fit in the 32 bits that JAX would give them."""
    # Each batch is checked too. This check finds the problem before the run begins.
    for source in members_of(data):
        for key, column in source.stored.items() if isinstance(source, Columns) else ():
            if limit := narrowed(column.dtype):
                source.require(key, *limit)


def takes_data(make: Callable[..., Task]) -> bool:
    """Whether `make` has an argument `data: TaskData`. Any other `data` is a key of `task`."""
    data = inspect.signature(make).parameters.get("data")
    return data is not None and (
        data.annotation is TaskData or str(data.annotation).split(".")[-1] == "TaskData"
    )
