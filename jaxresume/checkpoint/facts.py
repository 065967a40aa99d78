"""What a checkpoint says of its run, beside the state. A manifest holds it under `run`."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import TypedDict

from jaxresume.checkpoint.retention import Retention
from jaxresume.storage.documents import Document

# A PartitionSpec: for each axis of an array, the mesh axis or axes that divide it.
Spec = list[str | list[str] | None]

# For a run on a pipeline of the user's own, a key of `Conditions.data` and of the stored cursor.
PIPELINE = "pipeline"
# For a run with a batch ramp, a key of `Conditions.stream`.
BATCH_RAMP = "data.batch_ramp"
# In place of the next batch's digest, where such a pipeline has ended.
NO_MORE_BATCHES = "end"


class LeafOutline(TypedDict):
    type: str  # such as float32[2, 3]
    spec: Spec | None


Outline = dict[str, LeafOutline]


class MeshOutline(TypedDict):
    axes: list[list[str | int]]  # each name with its size
    types: list[str]
    devices: list[int]


class EvaluationSchedule(TypedDict):
    on: bool
    every_steps: int | None


class ConsentedChange(TypedDict):
    key: str
    before: object
    now: object
    step: int


@dataclass(frozen=True)
class Conditions:
    """All that decides which numbers a step produces, given the state before it."""

    settings: Document = field(default_factory=dict)
    stream: Document = field(default_factory=dict)
    data: Document = field(default_factory=dict)
    environment: Document = field(default_factory=dict)

    @property
    def is_pipeline(self) -> bool:
        """Whether the data is a pipeline of the user's own, and no `Stream`."""
        return PIPELINE in self.data


@dataclass(frozen=True)
class Totals:
    """Running sums. A checkpoint carries them, so they are the same wherever a stop fell."""

    epoch: int = 0
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0

    def after(self, epoch: int, loss: float | None, weight: float, skipped: bool) -> "Totals":
        totals = self if epoch == self.epoch else Totals(epoch, 0.0, 0.0, self.skipped)
        if skipped:
            in_a_row = self.skipped_in_a_row + 1
            return replace(totals, skipped=self.skipped + 1, skipped_in_a_row=in_a_row)
        if loss is None or not math.isfinite(loss * weight):
            loss = weight = 0.0
        return Totals(
            epoch, totals.epoch_loss + loss * weight, totals.epoch_weight + weight, self.skipped
        )

    @property
    def mean_loss(self) -> float | None:
        return self.epoch_loss / self.epoch_weight if self.epoch_weight else None


@dataclass(frozen=True)
class EarlyStoppingState:
    """The count for early stopping. Checkpoints and evaluations store it, so it survives a stop."""

    goal: str = ""
    best: float | None = None
    waited: int = 0  # evaluations since the best


@dataclass(frozen=True)
class SpikeWatch:
    """What `on_spike` knows of the steps so far. It is the same wherever a stop fell."""

    since: int  # A recovery goes back no further than this step.
    reach: list[int]  # how many steps it may have to go back: see `Retention`
    losses: list[float] = field(default_factory=list)  # the last `window`
    examples: int = 0  # in the last batch
    checksum: int = 0  # of all losses so far


@dataclass(frozen=True)
class RunFacts:
    """The fields are named as in the file. The defaults describe a run with no step yet."""

    # The same in all checkpoints of one attempt.
    attempt: int = 0
    conditions: Conditions = field(default_factory=Conditions)
    changes: list[ConsentedChange] = field(default_factory=list)
    outline: Outline = field(default_factory=dict)  # of the state before the attempt's first step
    mesh: MeshOutline = field(default_factory=lambda: MeshOutline(axes=[], types=[], devices=[]))
    retention: Retention = field(default_factory=Retention)
    evaluation: EvaluationSchedule | None = None  # None where it was not recorded
    objects: dict[str, str] = field(default_factory=dict)  # checksums of the data in buckets
    # Of this checkpoint.
    reasons: list[str] = field(default_factory=list)
    time: float = 0.0
    epoch: int = 0
    evaluated: bool = False
    finished: bool = False  # It stopped early, and will not train on.
    standing: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    next_batch: str | None = None  # its digest
    totals: Totals = field(default_factory=Totals)
    watch: SpikeWatch | None = None  # only with `on_spike`

    @classmethod
    def from_json(cls, stored: Document) -> "RunFacts":
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        for name, kind in _NESTED.items():
            known[name] = kind(**known.get(name, {}))
        if known.get("watch"):
            known["watch"] = SpikeWatch(**known["watch"])
        return cls(**known)


_NESTED = {
    "conditions": Conditions,
    "retention": Retention,
    "standing": EarlyStoppingState,
    "totals": Totals,
}
