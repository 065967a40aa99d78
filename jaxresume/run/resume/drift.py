"""What may change at a resume. Pure functions of what was and what is."""

import dataclasses
import enum
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxresume.checkpoint.facts import BATCH_RAMP as BATCH_RAMP
from jaxresume.checkpoint.facts import ConsentedChange
from jaxresume.data.ramp import Ramp, sizes_by_step
from jaxresume.errors import Refused
from jaxresume.storage.documents import Document

BATCH_SIZE = "data.batch_size"
TRANSFORM = "data.transform"
OBJECTS = "data.objects"
CODE = "step.code"


@dataclass(frozen=True)
class Timing:
    """Where a run stands, and where it ends by its earlier settings and by those of now."""

    step: int
    updates: int  # the steps that were not skipped
    last_step_before: int | None
    last_step: int | None


@dataclass(frozen=True)
class RateChange:
    """What the changed settings do to the learning rate."""

    free: Collection[str] = ()  # changed keys that need no consent at this point of the run
    derived: Collection[str] = ()  # those of them that follow from others, and that nobody typed
    keys: Collection[str] = ()  # changed keys that make no difference for `same_for` updates
    same_for: float = 0
    warnings: Sequence[str] = ()  # of a jump, for the refusal and for the log
    reasons: Sequence[str] = ()  # for the refusal only
    remarks: Sequence[str] = ()  # for the log only


@dataclass(frozen=True)
class Settings:
    """Hyperparameters by dotted key, and how to treat a change to each."""

    values: Document
    is_free: Callable[[str], bool] = lambda key: False  # whether it may change without consent
    fixed: Collection[str] = ()  # may never change
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys newer than the run
    config: Document = field(default_factory=dict)  # kept with the attempt, not compared
    same_on_any_device_count: bool = False
    evaluation_data: str = ""  # a fingerprint, where it is known and matters
    evaluation_sources: Collection[object] = ()  # opened, where they are known
    deterministic: bool | None = None  # of the step; None where it is the caller's own
    strict: bool = False  # A resume that is found not to be exact is refused.
    # Takes the earlier values and these. None where the settings do not decide the rate.
    compare_rates: Callable[[Document, Document, Timing], RateChange] | None = None

    def changes_since(self, before: Mapping[str, object]) -> list["Change"]:
        found = changes(self._completed(before), self.values)
        return [change for change in found if not self.is_free(change.key)]

    def differ_from(self, before: Mapping[str, object]) -> bool:
        """Whether any key differs, even a key that may change freely."""
        return bool(changes(self._completed(before), self.values))

    def rate_change(self, before: Mapping[str, object], timing: Timing) -> RateChange:
        compare = self.compare_rates
        return compare(self._completed(before), self.values, timing) if compare else RateChange()

    def _completed(self, before: Mapping[str, object]) -> Document:
        known = {key: value for key, value in self.defaults.items() if key in self.values}
        return {**known, **before}


@dataclass(frozen=True)
class Change:
    key: str
    before: object
    now: object

    def __str__(self) -> str:
        before, now = (json.dumps(value, ensure_ascii=False) for value in (self.before, self.now))
        return f"{self.key}: {before} -> {now}"

    def consented_at(self, step: int) -> ConsentedChange:
        return ConsentedChange(key=self.key, before=self.before, now=self.now, step=step)


def changes(before: Mapping[str, object], now: Mapping[str, object]) -> list[Change]:
    keys = sorted({*before, *now})
    pairs = (Change(key, before.get(key), now.get(key)) for key in keys)
    return [pair for pair in pairs if not _same(pair.before, pair.now)]


def ramp_of(stream: Document) -> Ramp | None:
    """The batch ramp of a recorded stream, or None if its batch size never changes."""
    return Ramp.of(sizes_by_step(stream.get(BATCH_RAMP, {})))


def batch_sizes(stream: Document) -> Ramp:
    """The batch size at each step of a recorded stream, with or without a ramp."""
    return ramp_of(stream) or Ramp((1,), (stream[BATCH_SIZE],))


def same_next_batch(before: Document, now: Document, step: int) -> bool:
    """Whether two streams that go on from one place give `step` the same batch."""
    differing = {change.key for change in changes(before, now)}
    if not differing:
        return True
    only_sizes = differing <= {BATCH_SIZE, BATCH_RAMP}
    return only_sizes and batch_sizes(before).size_at(step) == batch_sizes(now).size_at(step)


def weight_key(source: str) -> str:
    return f"data.train.{source}.weight"


def is_weight_key(key: str) -> bool:
    return key.startswith("data.train.") and key.endswith(".weight")


def may_change(stream_key: str) -> bool:
    """Whether `--allow-change` can allow this key. A stream's other settings fix its order."""
    return stream_key in (BATCH_SIZE, BATCH_RAMP) or is_weight_key(stream_key)


def covers(allowed: Iterable[str], key: str) -> bool:
    """Whether `allowed` names this key or its section: `optimizer` covers `optimizer.name`."""
    return any(key == name or key.startswith(f"{name}.") for name in allowed)


def was_consented(change: Change, recorded: Iterable[ConsentedChange]) -> bool:
    """Whether the latest recorded change to this key set the value that it has now."""
    values = [entry["now"] for entry in recorded if entry["key"] == change.key]
    return bool(values) and _same(values[-1], change.now)


def flatten(settings: object, prefix: str = "") -> Document:
    """Nested settings by dotted key, as the JSON values they will be stored as."""
    plain = as_json(settings, prefix or "settings")
    if not isinstance(plain, dict):
        raise Refused(f"settings must be a mapping, not a {type(settings).__name__}.")
    flat = {}
    for key, value in plain.items():
        nested = isinstance(value, dict)
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def as_json(value: Any, name: str) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): as_json(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, name) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and hasattr(value, "dtype")):
        return np.dtype(value).name
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), name)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise Refused(
        f"The setting {name} is a {type(value).__name__}, which cannot be compared between "
        "launches. Describe it with numbers, strings and lists."
    )


def _same(one: object, other: object) -> bool:
    return bool(one == other) or json.dumps(one) == json.dumps(other)  # NaN is NaN here
