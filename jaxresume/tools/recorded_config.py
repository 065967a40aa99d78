"""The config that an attempt ran with, rebuilt from the run's own records."""

import contextlib
import copy
import glob
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxresume.checkpoint.manifest import Manifest
from jaxresume.config import arguments
from jaxresume.config.load import key_of, load
from jaxresume.config.schema import KEYS, Config
from jaxresume.config.settings import BEFORE_THE_KEY
from jaxresume.errors import Refused
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import Attempt, InferredAttempt, RunDirectory
from jaxresume.run.resume.drift import covers
from jaxresume.storage import inputs
from jaxresume.storage.documents import Document

if TYPE_CHECKING:
    from jaxresume.tasks.family import Family
    from jaxresume.training.task import Task

Key = tuple[str, ...]

_TASK: Key = ("task", "name")


def attempt_of(directory: RunDirectory, saved: Manifest) -> Attempt | None:
    """The attempt that made a checkpoint's step. None if its folder is lost."""
    step, number = saved.step, saved.run.attempt
    if any(journal.read(directory.saves(number), step, step)):
        return directory.attempt(number)
    # A checkpoint that was copied from elsewhere may name any attempt.
    return next((one for one in directory.lineage(directory.latest()) if one.step < step), None)


def is_of_the_trainer(attempt: Attempt) -> bool:
    """Whether `train` made the attempt. A user's own loop records no config."""
    return "task" in attempt.config


def config_of(directory: RunDirectory, attempt: Attempt, overrides: Sequence[str] = ()) -> Config:
    """The attempt's config, with its paths as they are found from here. No task is run.

    `overrides` are as for `train`, and their paths start from the present working directory.
    """
    if isinstance(attempt, InferredAttempt):
        raise Refused(
            f"The config of attempt {attempt.number} is not known, because its attempt.json in "
            f"{directory.path} is missing or damaged. Choose steps that another attempt made."
        )
    values = load(_as_written(attempt), overrides).model_dump(mode="json", exclude_unset=True)
    given = [*map(key_of, overrides)]
    for key, name in _paths(values).items():
        if covers(given, ".".join(key)):
            found = _find(name, os.getcwd())
        else:
            found = next(filter(None, _places(directory, attempt, key, name)), None)
        section = values
        for part in key[:-1]:
            section = section[part]
        function = f":{section[key[-1]].rpartition(':')[2]}" if key == _TASK else ""
        section[key[-1]] = (found or name) + function
    return load({**values, "run_dir": str(directory.path)})


def is_there(name: str) -> bool:
    """Whether there is anything at a path of a config that `config_of` has returned."""
    return _find(name, os.getcwd()) is not None


def open_task(config: Config, attempt: Attempt, stand_in: object = None) -> tuple["Family", "Task"]:
    """The task, with its data read as the attempt read it. This runs the task's code.

    `stand_in` replaces `data.train`.
    """
    from jaxresume.tasks.find import find_family, load_task  # This import takes seconds.

    family = find_family(config.task.name)
    # A run that recorded no value for such an argument began before it had a better default.
    earlier = arguments.defaults(family.make_task)
    kept = {key: earlier[key] for key in family.new_run_defaults if key in earlier}
    task = config.task.model_validate(kept | config.task.model_dump())
    config = config.model_copy(update={"task": task})
    return family, load_task(
        config, family, stand_in, None if stand_in else attempt.conditions.data
    )


def working_directory(directory: RunDirectory, attempt: Attempt) -> str:
    """The folder in which the task's own relative paths and its modules are most likely found."""
    home, here = _launched_in(directory, attempt), os.getcwd()
    if home is None or home == here:
        return here
    # A run that was copied elsewhere has left its files behind.
    names = (name for name in _paths(attempt.config).values() if "://" not in name)
    return here if any(_find(name, here) and not _find(name, home) for name in names) else home


def _launched_in(directory: RunDirectory, attempt: Attempt) -> str | None:
    """Where the attempt was launched, if a relative `run_dir` shows it."""
    given = os.path.normpath(attempt.config.get("run_dir") or os.sep)
    # A fork has copies of the old run's attempts.
    for run in (str(directory.path), (directory.forked_from() or {}).get("run", "")):
        folder = run.removesuffix(given)
        if not os.path.isabs(given) and folder.endswith(os.sep) and os.path.isdir(folder):
            return os.path.abspath(folder)
    return None


def _as_written(attempt: Attempt) -> Document:
    """The attempt's config without the keys that have their default values."""
    # An attempt records every key, but setting some keys has an effect even at the default value.
    values = copy.deepcopy(attempt.config)
    for key, earlier in BEFORE_THE_KEY.items():
        section, name = key.split(".")
        values[section].setdefault(name, earlier)
    data = attempt.conditions.data
    sources = data.get("sources", {"": data}).values()
    reads_tokens = any(key.endswith(":tokens") for source in sources for key in source)
    for key, field in KEYS.items():
        section, _, name = key.rpartition(".")
        place = values.get(section, {}) if section else values
        # That key also says that several .npy files are one corpus.
        is_needed = key == "data.sequence_length" and reads_tokens
        if name in place and place[name] == field.default and not is_needed:
            del place[name]
    return values


def _paths(values: Document) -> dict[Key, str]:
    """The paths that a config names, by their keys."""
    found: dict[Key, str] = {}

    def visit(key: Key, value: object) -> None:
        if isinstance(value, str):
            found[key] = value
        elif isinstance(value, dict):
            is_in_a_mixture = key[:-1] == ("data", "train")
            for name in ["path"] if is_in_a_mixture else value:
                visit((*key, name), value[name])

    visit(("data", "train"), values["data"].get("train"))
    visit(("data", "eval"), values["data"].get("eval"))
    visit(("eval", "sets"), values.get("eval", {}).get("sets"))
    visit(("init_from",), values.get("init_from"))
    if (file := values["task"]["name"].rpartition(":")[0]).endswith(".py"):
        found[_TASK] = file
    return found


def _places(directory: RunDirectory, attempt: Attempt, key: Key, name: str) -> Iterator[str | None]:
    """Where to look for a recorded path, in order. None stands for a place that lacks it."""
    for folder in (_launched_in(directory, attempt), os.getcwd()):
        yield folder and _find(name, folder)
    if key[:2] not in (_TASK, ("data", "train")):
        return  # The others may name something else at each launch.
    # A resume accepts the same file under another path.
    for later in reversed(directory.attempts(since=attempt.number + 1)):
        moved = _paths(later.config).get(key) if is_of_the_trainer(later) else None
        if moved and (key != _TASK or os.path.basename(moved) == os.path.basename(name)):
            for folder in (_launched_in(directory, later), os.getcwd()):
                yield folder and _find(moved, folder)


def _find(name: str, folder: str) -> str | None:
    """`name` as seen from `folder`, if anything is there."""
    if "://" in name:
        with contextlib.suppress(Refused):
            inputs.match(name)
            return name
        return None
    expanded = inputs.expand(name)
    # The last is for the two files of a Megatron prefix.
    patterns = (glob.escape(expanded), expanded, f"{glob.escape(expanded)}.idx")
    if not any(any(glob.iglob(one, root_dir=folder, recursive=True)) for one in patterns):
        return None
    return name if os.path.isabs(expanded) else os.path.join(folder, name)
