"""Optional dependencies, and the command that installs one that is missing."""

import importlib
import shlex
import tomllib
from types import ModuleType

from jaxresume import shipped
from jaxresume.errors import MissingHere


def install_command(extra: str) -> str:
    """The words that follow "Run" in a message."""
    if shipped.is_checkout():
        return f"pip install -e '.[{extra}]' in jaxresume's folder"
    # Never `jaxresume[extra]`: a package of that name on an index would be a stranger's.
    project = tomllib.loads((shipped.folder() / "pyproject.toml").read_text())["project"]
    packages = shlex.join(project["optional-dependencies"][extra])
    return f"pip install {packages} to get the extra [{extra}]"


def missing(what: str, extra: str) -> MissingHere:
    return MissingHere(f"{what}. Run {install_command(extra)}.")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`. If it is missing, refuse with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(f"{purpose} needs {error.name}, which is not installed", extra) from None
