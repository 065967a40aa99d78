"""The first step at which two runs differ, and how their setups differ."""

from dataclasses import dataclass
from typing import Any

from jaxresume.config import arguments
from jaxresume.config.settings import without_effect
from jaxresume.errors import Refused
from jaxresume.run.directory import recoveries
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.journal import Line
from jaxresume.run.resume import drift, environment
from jaxresume.storage.files import PathLike
from jaxresume.tools.earlier_defaults import earlier_defaults
from jaxresume.tools.history import history

_NOT_COMPARED = ("run_dir",)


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
    (config_a, found_a), (config_b, found_b) = _setup(a), _setup(b)
    config = _differences(_completed(config_a, config_b), _completed(config_b, config_a))
    versions = _other_environment(found_a, found_b)
    first = partings[0] if partings else None
    return Comparison(
        first is None, (last[0], last[1]), compared, first, other_batch, config, versions
    )


def _partings(one: Line, other: Line) -> list[Parting]:
    """How two rows of one step differ. Only the metrics that both runs evaluated are compared."""
    keys = [key for key in ("batch", "loss") if one[key] != other[key]]
    ours, theirs = one.get("eval", {}), other.get("eval", {})
    if any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()):
        keys.append("eval")
    return [Parting(one["step"], key, one[key], other[key]) for key in keys]


def _setup(run: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The latest attempt's settings and its environment."""
    directory = RunDirectory.existing(run)
    attempt = directory.latest()
    assert attempt is not None  # It has history.
    now = attempt.conditions
    config = drift.flatten(attempt.config)
    # The stream has the ramp as one value.
    config = {key: x for key, x in config.items() if not drift.covers([drift.BATCH_RAMP], key)}
    config.pop("optimizer.groups", None)  # The settings have the keys of each group.
    config |= {**now.settings, **now.stream}
    config |= {f"training data ({key})": value for key, value in now.data.items()}
    config["changed at a resume"] = [f"{c['key']} at step {c['step']}" for c in attempt.changes]
    config["skipped by a fork"] = (directory.forked_from() or {}).get("skip_steps", [])
    made = recoveries.read(directory).made
    config["skipped by a recovery"] = [one.skip_steps for one in made if one.skip_steps]
    return {k: v for k, v in config.items() if k not in _NOT_COMPARED}, now.environment


def _completed(config: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """`config`, with defaults for the keys that only the other, newer run has recorded."""
    if not all("task.name" in one and "train.precision" in one for one in (config, other)):
        return config  # A loop of one's own records what it likes.
    defaults = earlier_defaults() | {key: other.get(key) for key in without_effect(config)}
    missing, name = other.keys() - config.keys(), config["task.name"]
    if name == other["task.name"] and any(key.startswith("task.") for key in missing):
        from jaxresume.tasks.find import BUILT_IN  # This takes seconds, and is seldom needed.

        if name in BUILT_IN:
            defaults |= drift.flatten({"task": arguments.defaults(BUILT_IN[name].make_task)})
    return {**{key: defaults[key] for key in missing if key in defaults}, **config}


def _other_environment(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """How the environments differ, in the entries that both runs have recorded."""
    known = {change.key for change in environment.changes(b, a, drift.Settings({}))}
    found = environment.changes(a, b, drift.Settings({}))
    return {change.key: (change.before, change.now) for change in found if change.key in known}


def _differences(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {change.key: (change.before, change.now) for change in drift.changes(a, b)}
