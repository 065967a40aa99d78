"""Programs, commands and configs written for a released version keep working.

At a release: `python -m tests.test_released_names > tests/fixtures/released-names.json`.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest
import typer.main

import jaxresume as jr
from jaxresume import errors
from jaxresume.cli.main import app
from jaxresume.config.schema import SECTIONS, Config

TOOLS = {
    **{name: [name] for name in ("checkpoints", "inspect", "verify", "diff", "export")},
    "status": ["status"],
    "requests": ["save", "stop"],
    "report": ["report"],
}


def of_callable(name, thing):
    """One line for each thing that a caller can rely on."""
    yield name
    if inspect.isclass(thing):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:])
        yield from (f"{name}.{member}" for member in vars(thing) if not member.startswith("_"))
        if issubclass(thing, BaseException) and "__init__" not in vars(thing):
            return
    for place, (key, one) in enumerate(inspect.signature(thing).parameters.items()):
        yield f"{name}({key})"
        if one.kind == one.POSITIONAL_OR_KEYWORD:
            yield f"{name}({key} in place {place})"
        if one.default is not one.empty:
            yield f"{name}({key}={one.default!r})"


def public_names():
    for name in jr.__all__:
        yield from of_callable(f"jr.{name}", getattr(jr, name))
    for name in (
        "Error",
        "Refused",
        "Diverged",
        "SaveFailed",
        "ReadFailed",
        "Preempted",
        "Stopped",
    ):
        yield from of_callable(f"errors.{name}", getattr(errors, name))
    for module, names in TOOLS.items():
        for name in names:
            function = getattr(importlib.import_module(f"jaxresume.tools.{module}"), name)
            yield from of_callable(f"tools.{module}.{name}", function)
            result = inspect.signature(function).return_annotation
            for field in dataclasses.fields(result) if dataclasses.is_dataclass(result) else ():
                yield f"tools.{module}.{name}().{field.name}"
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for one in command.params for flag in one.opts if flag.startswith("-"))
        yield from (f"jaxresume {name} {flag}".strip() for flag in ("", *flags))
    for prefix, section in {"": Config, **{f"{x}.": kind for x, kind in SECTIONS.items()}}.items():
        for key, field in section.model_fields.items():
            yield f"config {prefix}{key}"
            if not field.is_required() and key not in SECTIONS:
                yield f"config {prefix}{key}: {field.default!r}"


def test_every_released_name_argument_flag_and_key_is_still_there():
    released = json.loads((Path(__file__).parent / "fixtures/released-names.json").read_text())
    assert "jr.Run(max_skipped_steps=20)" in released
    assert sorted(set(released) - set(public_names())) == []


@pytest.mark.parametrize("name", jr.__all__)
def test_a_public_name_describes_each_argument_and_gives_an_example(name):
    thing = getattr(jr, name)
    text = thing.__doc__
    assert ">>>" in text or "```" in text
    if not (inspect.isclass(thing) and issubclass(thing, BaseException)):
        assert [key for key in inspect.signature(thing).parameters if f"{key}:" not in text] == []


if __name__ == "__main__":
    print(json.dumps(sorted(set(public_names())), indent=1))
