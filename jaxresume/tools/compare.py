"""The first step at which two runs part, and how they were set up differently."""

import itertools
from dataclasses import dataclass
from typing import Any

from jaxresume.errors import Refused
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.journal import Line
from jaxresume.run.resume import drift
from jaxresume.storage.files import PathLike
from jaxresume.tools.history import history

_NO_PART_OF_A_RUN = ("run_dir",)


@dataclass(frozen=True)
class Parting:
    step: int
    what: str  # batch, loss or eval
    a: Any
    b: Any


@dataclass(frozen=True)
class Comparison:
    identical: bool  # as far as both have come
    steps: tuple[int, int]  # how far each has come
    compared: int
    first_difference: Parting | None
    first_other_batch: int | None
    config: dict[str, tuple[Any, Any]]
    environment: dict[str, tuple[Any, Any]]


def compare(a: PathLike, b: PathLike) -> Comparison:
    partings: list[Parting] = []
    other_batch, compared, last = None, 0, [0, 0]
    sides = [history(a), history(b)]
    rows = [next(side, None) for side in sides]
    while steps := [row["step"] for row in rows if row]:
        one, other = rows
        if one and other and one["step"] == other["step"]:
            compared += 1
            partings = partings or _partings(one, other)
            if other_batch is None and one["batch"] != other["batch"]:
                other_batch = one["step"]
        for side, row in enumerate(rows):
            if row and row["step"] == min(steps):
                last[side], rows[side] = row["step"], next(sides[side], None)
    if not compared:
        raise Refused(f"{a} and {b} have no step in common yet, so there is nothing to compare.")
    config, environment = itertools.starmap(_differences, zip(_setup(a), _setup(b), strict=True))
    first = partings[0] if partings else None
    return Comparison(
        first is None, (last[0], last[1]), compared, first, other_batch, config, environment
    )


def _partings(one: Line, other: Line) -> list[Parting]:
    """An evaluation that only one of the runs made is no difference."""
    keys = (key for key in ("batch", "loss", "eval") if key in one and key in other)
    return [Parting(one["step"], k, one[k], other[k]) for k in keys if one[k] != other[k]]


def _setup(run: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The latest attempt's settings and its environment."""
    directory = RunDirectory.existing(run)
    attempt = directory.latest()
    assert attempt is not None  # It has history.
    now = attempt.conditions
    config = {**drift.flatten(attempt.config), **now.settings, **now.stream}
    config |= {f"training data ({key})": value for key, value in now.data.items()}
    config["changed at a resume"] = [f"{c['key']} at step {c['step']}" for c in attempt.changes]
    config["skipped by a fork"] = (directory.forked_from() or {}).get("skip_steps", [])
    return {k: v for k, v in config.items() if k not in _NO_PART_OF_A_RUN}, now.environment


def _differences(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {change.key: (change.before, change.now) for change in drift.changes(a, b)}
