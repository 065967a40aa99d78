"""The settings in which runs differ. Pure functions of what their attempts recorded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxresume.config.settings import BEFORE_THE_KEY, without_effect
from jaxresume.run.directory.attempts import Attempt
from jaxresume.run.resume import drift
from jaxresume.storage.documents import Document
from jaxresume.tools.earlier_defaults import earlier_defaults

# The arguments that a built-in task gained after its release, with what it did until then. The
# task's own signature has them too, but reading that imports JAX.
LATER_ARGUMENTS: dict[str, Document] = {"gpt": {"task.loss": "whole"}}

_TASK = "task.name"
_UNSET: tuple[object, ...] = (None, [], {})


@dataclass(frozen=True)
class Recorded:
    given: Document  # by dotted key
    implied: Document  # the defaults of the task's and the optimizer's own arguments
    of_the_trainer: bool

    def has(self, key: str) -> bool:
        return key in self.given or key in self.implied

    def get(self, key: str) -> object:
        return self.given.get(key, self.implied.get(key))

    def owner(self, key: str) -> object:
        """The name of the task or the optimizer that this key is an argument of."""
        return self.given.get(f"{key.partition('.')[0]}.name") if self.of_the_trainer else None


def recorded_by(attempt: Attempt) -> Recorded | None:
    """None if the attempt's record is lost."""
    stored = {**attempt.conditions.stream, **attempt.conditions.settings}
    if "task" not in attempt.config:
        is_known = stored or attempt.conditions.data
        return Recorded(stored, {}, of_the_trainer=False) if is_known else None
    given = dict(_by_dotted_key(attempt.config))
    given.pop("run_dir", None)
    given[_TASK] = stored.get(_TASK, given[_TASK])  # The stored name has no folder in it.
    implied = {key: x for key, x in stored.items() if not drift.covers(given, key)}
    implied = LATER_ARGUMENTS.get(str(given[_TASK]), {}) | implied
    idle = without_effect(given)
    given = {key: x for key, x in (earlier_defaults() | given).items() if key not in idle}
    return Recorded(given, implied, of_the_trainer=True)


def differing(runs: Sequence[Recorded | None]) -> list[Document]:
    """For each run, its value of each setting that is not the same in all runs."""
    known = [run for run in runs if run]
    found: dict[str, list[object]] = {}
    for key in sorted({key for run in known for key in (*run.given, *run.implied)}):
        having = [run for run in known if run.has(key)]
        defaults = {run.owner(key): run.implied[key] for run in having if key in run.implied}
        # A run from before an argument existed had its default, which a later run has recorded.
        values = [x.get(key) if x.has(key) else defaults.get(x.owner(key) or "") for x in known]
        compared = [x for run, x in zip(known, values, strict=True) if _counts(run, key, having)]
        if any(not _same(value, compared[0]) for value in compared):
            found[key] = values
    rows = iter(zip(*found.values(), strict=True))
    return [dict(zip(found, next(rows, ()), strict=True)) if run else {} for run in runs]


def _counts(run: Recorded, key: str, having: Sequence[Recorded]) -> bool:
    """Whether the run takes part in the comparison of this key, which it may not have."""
    if run.has(key) or key == _TASK:
        return True
    if key in BEFORE_THE_KEY:
        return False  # It has no effect on this run.
    # A missing key is not shown where another key explains it: sgd has no b1, and a user's own
    # loop has no mesh.
    return any(key in x.given and x.of_the_trainer == run.of_the_trainer for x in having)


def _by_dotted_key(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Flatten nested values. A mapping from steps, such as a batch ramp, stays one value."""
    for key, value in values.items():
        if isinstance(value, dict) and not all(map(str.isdecimal, value)):
            yield from _by_dotted_key(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _same(one: object, other: object) -> bool:
    return (one in _UNSET and other in _UNSET) or not drift.changes({"": one}, {"": other})
