"""Optional dependencies, and the command that installs one that is missing."""

import importlib
from types import ModuleType

from jaxresume.errors import MissingHere


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' in jaxresume's folder"


def missing(what: str, extra: str) -> MissingHere:
    return MissingHere(f"{what}. Run {install_command(extra)}.")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(f"{purpose} needs {error.name}, which is not installed", extra) from None
