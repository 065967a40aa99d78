"""How a step that is made again differs from what the run has recorded. Pure functions."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from jaxresume.data.cursor import Cursor
from jaxresume.run.directory.rows import Metrics, Row
from jaxresume.storage.documents import Document

What = Literal[
    "history", "checkpoint", "task", "data", "records", "batch", "loss", "metrics", "evaluation"
]

_MOST_NAMED = 5


@dataclass(frozen=True)
class Difference:
    step: int | None  # None for changed data that shows in no audited step
    what: What
    detail: str
    doubt: str = ""  # why equal bits could not be expected here, if that is so


@dataclass
class Findings:
    """What an audit has found so far. Each leg takes it over from the one before."""

    difference: Difference | None = None  # the first, of all but the two kinds below
    evaluation: Difference | None = None
    changed_data: str = ""
    changed_defaults: str = ""
    doubt: str = ""  # Once numbers may have been rounded otherwise, all later ones may differ.
    doubt_of_weights: str = ""  # why the initial weights may not be the run's
    leaves: list[str] = field(default_factory=list)  # those that differ in the last checkpoint
    evaluations: int = 0  # how many were equal
    notes: list[str] = field(default_factory=list)
    is_over: bool = False

    @classmethod
    def from_json(cls, stored: Document) -> "Findings":
        differences: Document = {
            key: stored[key] and Difference(**stored[key]) for key in ("difference", "evaluation")
        }
        return cls(**stored | differences)


def of_rows(recorded: Row, made: Row) -> Difference | None:
    """The first that differs of the records, the batch, the loss and the metrics."""
    fields: dict[What, tuple[str, ...]] = {
        "records": ("epoch", "offset", "examples", "records"),
        "batch": ("batch",),
        "loss": ("loss", "skipped", "epoch_loss"),
    }
    for what, names in fields.items():
        pair = ({name: getattr(row, name) for name in names} for row in (recorded, made))
        if how := of_values(*pair):
            return Difference(made.step, what, how)
    how = of_values(recorded.metrics or {}, made.metrics or {})
    return Difference(made.step, "metrics", how) if how else None


def of_evaluations(step: int, recorded: Metrics, made: Metrics) -> Difference | None:
    how = of_values(recorded, made)
    return Difference(step, "evaluation", how) if how else None


def of_values(recorded: Mapping[str, object], made: Mapping[str, object]) -> str:
    """Empty if they are the same."""

    def shown(values: Mapping[str, object], name: str) -> str:
        return json.dumps(values[name]) if name in values else "none"

    names = [x for x in {**recorded, **made} if shown(recorded, x) != shown(made, x)]
    then, now = (listed(f"{x} {shown(side, x)}" for x in names) for side in (recorded, made))
    return f"The run has {then}; the audit gets {now}." if names else ""


def of_places(reached: Cursor, stored: Cursor, may_skip: bool) -> str:
    """Empty if `stored` goes on from `reached`. A fork `may_skip` records."""
    is_ahead = may_skip and stored.position > reached.position
    if stored.examples == reached.examples and (is_ahead or stored.position == reached.position):
        return ""
    names = ("epoch", "offset", "examples")
    return of_values(*({name: getattr(x, name) for name in names} for x in (stored, reached)))


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more
