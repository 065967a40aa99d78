"""The stored record of a run's spike recoveries.

Each attempt writes the whole record to a new file. If that file is damaged, an older one is used.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage import documents, files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

Cause = Literal["spike", "divergence"]
Outcome = Literal["checking", "skipped", "machine fault", "not repeated", "abandoned"]

_SUFFIX = ".json"


@dataclass(frozen=True)
class Spike:
    step: int
    found_at: int  # later than `step` if a row of skipped steps began there
    cause: Cause
    loss: float | None
    level: float | None  # the median of the losses before it
    checksum: int  # of all losses through `found_at`


@dataclass(frozen=True)
class LeftOut:
    """Which batches a recovery skipped."""

    cursor: Document  # the position before the first skipped batch
    batches: int
    stream: Document  # as in `Conditions`; empty for a pipeline
    data: Document


@dataclass(frozen=True)
class Recovery:
    spike: Spike
    attempt: int  # the one that met the spike
    outcome: Outcome = "checking"
    checked_from: int | None = None  # the checkpoint from which the steps were made again
    first_difference: int | None = None  # the first step that came out otherwise, if it is known
    skip_steps: list[int] | None = None  # the first and the last, as they were numbered before
    left_out: LeftOut | None = None


@dataclass(frozen=True)
class Recoveries:
    made: list[Recovery] = field(default_factory=list)
    gaps: dict[int, int] = field(default_factory=dict)  # batches to pass over before each step
    back_to: int | None = None  # set until an attempt has gone back to this step, or further
    undone_through: int = 0  # Attempts up to this one may have rows that must not come again.
    policy: Document | None = None  # `on_spike`, in the attempt that wrote this
    # What makes a step a spike: the threshold, the window and the most skipped steps in a row.
    rule: list[float | None] | None = None
    rule_since: int = 0  # the step after which it last changed

    @property
    def count(self) -> int:
        """How many count toward the limit."""
        return sum(recovery.outcome != "abandoned" for recovery in self.made)

    @property
    def unchecked(self) -> Recovery | None:
        """The recovery whose steps are being run again, if there is one."""
        return self.made[-1] if self.made and self.made[-1].outcome == "checking" else None

    @classmethod
    def from_json(cls, stored: Document) -> "Recoveries":
        def recovery(one: Document) -> Recovery:
            left_out = one["left_out"] and LeftOut(**one["left_out"])
            return Recovery(**{**one, "spike": Spike(**one["spike"]), "left_out": left_out})

        gaps = {int(step): batches for step, batches in stored["gaps"].items()}
        return cls(**{**stored, "made": list(map(recovery, stored["made"])), "gaps": gaps})

    def to_json(self) -> Document:
        return dict(json.loads(json.dumps(asdict(self))))


def read(directory: RunDirectory) -> Recoveries:
    """Read the newest intact file. The record is empty for a run that never had `on_spike`."""
    folder = _folder(directory)
    numbers = files.numbered(folder, _SUFFIX)
    for number in reversed(numbers):
        path = folder / f"{number}{_SUFFIX}"
        try:
            stored = documents.read(path) or {}
        except documents.Malformed:
            stored = {}
        if stored.pop("crc", None) == _checksum(stored):
            return _up_to_date(directory, Recoveries.from_json(stored))
        log.warning(f"{path} is damaged. Going on without it.")
    # If there is only one file, nothing is lost: a second is written before any batch is skipped.
    # A fork is the exception, because its first file has the skipped batches of the old run.
    if len(numbers) > 1 or (numbers and directory.forked_from()):
        raise Refused(
            f"Every file in {folder} is damaged, so it is not known which batches this run leaves "
            "out. Put one back from a copy, or delete that folder to go on without them."
        )
    return Recoveries()


def write(directory: RunDirectory, attempt: int, recoveries: Recoveries) -> None:
    stored, folder = recoveries.to_json(), _folder(directory)
    files.make_folder(folder)
    documents.write(folder / f"{attempt}{_SUFFIX}", {**stored, "crc": _checksum(stored)})


def _up_to_date(directory: RunDirectory, known: Recoveries) -> Recoveries:
    """`known`, without its `back_to` if a later attempt has already done that rollback.

    This happens when the newest file is lost. Rolling back again would delete newer checkpoints.
    """
    if known.back_to is None:
        return known
    later = (number for number in directory.numbers() if number > known.undone_through)
    journals = (of(number) for number in later for of in (directory.history, directory.saves))
    return replace(known, back_to=None) if any(map(journal.read_last, journals)) else known


def _folder(directory: RunDirectory) -> Path:
    return directory.path / "recoveries"


def _checksum(stored: Document) -> int:
    return zlib.crc32(json.dumps(stored, sort_keys=True).encode())
