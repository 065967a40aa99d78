"""From `task.name` to a `Task` with its data."""

import dataclasses
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxresume.config import arguments
from jaxresume.config.schema import Config
from jaxresume.data.files import open_source
from jaxresume.data.sources import Columns, narrowed
from jaxresume.errors import Refused, suggest
from jaxresume.tasks import gpt, mlp
from jaxresume.tasks.data import TaskData
from jaxresume.training.task import Task

_BUILT_IN: dict[str, Callable[..., Task]] = {"gpt": gpt.make_task, "mlp": mlp.make_task}
_NO_DATA = "data.train is missing from the config, and the task brings no data of its own."


def load_task(config: Config, stand_in: Any = None) -> tuple[Task, dict[str, Any]]:
    """The task, with `train` and `eval` opened as sources, and its function's defaults.

    `stand_in` takes the place of `data.train`.
    """
    name, given = config.task.name, config.task.model_extra or {}
    make = _BUILT_IN.get(name) or _import(name)
    supplied = ["data"] if name in _BUILT_IN else []
    options = arguments.bind(make, given, "task", supplied=supplied)
    train, held_out = (
        _open(source, config) for source in (stand_in or config.data.train, config.data.eval)
    )
    if supplied:
        if train is None:
            raise Refused(_NO_DATA)
        options["data"] = TaskData(name, train, held_out)
    task = make(**options)
    if not isinstance(task, Task):
        raise Refused(f"{name} returned a {type(task).__name__}. It must return a jr.Task.")
    train = _open(task.train, config) if train is None else train
    held_out = _open(task.eval, config) if held_out is None else held_out
    if train is None:
        raise Refused(_NO_DATA)
    _require_32_bits(held_out)
    if task.transform is None:
        _require_32_bits(train)
    return dataclasses.replace(task, train=train, eval=held_out), arguments.defaults(make)


def _open(source: Any, config: Config) -> Any:
    return None if source is None else open_source(source, config.data.sequence_length)


def _require_32_bits(source: Any) -> None:
    """Each batch is checked as well, but this says so before the run has begun."""
    if isinstance(source, Columns):
        for key, column in source.stored.items():
            if limit := narrowed(column.dtype):
                source.require(key, *limit)


def _import(name: str) -> Callable[..., Task]:
    place, _, function = name.rpartition(":")
    if not place:
        hint = "" if name.endswith(".py") else f"{suggest(name, _BUILT_IN)} "
        raise Refused(
            f"Unknown task {name!r}. {hint}A task of your own is named my_file.py:make_task "
            "or package.module:function."
        )
    module = _import_file(place) if place.endswith(".py") else _import_module(place)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if function not in functions:
        raise Refused(f"{place} has no function {function}. {suggest(function, functions)}")
    return functions[function]  # type: ignore[no-any-return]


def _import_file(place: str) -> ModuleType:
    path = Path(place).expanduser().absolute()
    spec = importlib.util.spec_from_file_location(f"jaxresume_task_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Refused(f"No such task file: {path}.")
    _make_importable(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compiled from the source each time: cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _import_module(place: str) -> ModuleType:
    _make_importable(os.getcwd())
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports is not.
        raise Refused(
            f"No module named {place}. Install it, run from its folder, or name its file."
        ) from None


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
