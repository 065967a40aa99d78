"""The arguments that several commands share, and the two forms of a report."""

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
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=5.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def show(result: T, as_json: bool, as_text: Callable[[T], Iterable[str]]) -> None:
    """`result` is made of dataclasses and JSON's own types."""
    # JSON has no infinity, so that becomes text.
    lines = (
        [json.dumps(json.loads(json.dumps(result, default=vars), parse_constant=str))]
        if as_json
        else as_text(result)
    )
    sys.stdout.writelines(f"{line}\n" for line in lines)


def printable(text: object) -> str:
    """Users' text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in str(text))


def stay_on_cpu() -> None:
    """Before JAX is imported. A live run may hold the accelerator."""
    os.environ["JAX_PLATFORMS"] = "cpu"
