"""A function of the user's, named as `my_file.py:function` or `package.module:function`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from jaxresume import dry_run
from jaxresume.errors import MissingHere, Refused, suggest


def load(name: str, kind: str, also: type | tuple[()] = ()) -> Any:
    """The function that `name` names, or an instance of `also`."""
    place, _, function = name.rpartition(":")
    if not place:
        raise Refused(
            f"A {kind} is named my_file.py:function or package.module:function: {name!r}."
        )
    module = _import_file(place, kind) if place.endswith(".py") else _import_module(place)
    functions = {key: x for key, x in vars(module).items() if callable(x) or isinstance(x, also)}
    if function not in functions:
        raise Refused(f"{place} has no function {function}. {suggest(function, functions)}")
    return functions[function]


def _import_file(place: str, kind: str) -> ModuleType:
    dry_run.require_at_hand(place)
    path = Path(place).expanduser().absolute()
    spec = importlib.util.spec_from_file_location(f"jaxresume_{kind}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Refused(f"No such {kind} file: {path}.")
    _make_importable(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compiled from the source each time: cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    cloudpickle.register_pickle_by_value(module)  # A reader process could not import it.
    return module


def _import_module(place: str) -> ModuleType:
    _make_importable(os.getcwd())
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports is not.
        raise MissingHere(
            f"No module named {place}. Install it, run from its folder, or name its file."
        ) from None


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
