"""Where the files are that come with the package: configs, examples, scripts and pyproject.toml."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel has the files in this folder. See `force-include` in pyproject.toml.
IN_A_WHEEL = PACKAGE / "_shipped"


def is_checkout() -> bool:
    """Whether the package runs from its source tree, as it does after `pip install --editable`."""
    return not IN_A_WHEEL.is_dir()


def folder() -> Path:
    """The folder that holds `configs/`, `pyproject.toml` and the others."""
    return PACKAGE.parent if is_checkout() else IN_A_WHEEL
