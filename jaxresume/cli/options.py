"""The arguments that several commands share, and printing a result as text or as JSON."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import Annotated, TypeVar

import typer

T = TypeVar("T")

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to set, such as train.epochs=5."),
]
MovedPaths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="New paths of files that have moved: data.train=PATH."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def show(result: T, as_json: bool, as_text: Callable[[T], Iterable[str]]) -> None:
    """Print `result`, which consists of dataclasses and JSON types."""
    # JSON has no NaN or infinity, so those values become strings.
    lines = (
        [json.dumps(json.loads(json.dumps(result, default=vars), parse_constant=str))]
        if as_json
        else as_text(result)
    )
    sys.stdout.writelines(f"{line}\n" for line in lines)


def printable(text: object) -> str:
    """Replace control characters, so that text from a file cannot control the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in str(text))


def stay_on_cpu() -> None:
    """Keep JAX off the accelerator, which a live run may hold. Call it before importing JAX."""
    os.environ["JAX_PLATFORMS"] = "cpu"
