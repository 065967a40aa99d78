"""What a run has done about its spikes, as it is stored.

Each attempt writes all of it to a file of its own, so a damaged file has an older one behind it.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field
from typing import Literal

from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage import documents, files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

Outcome = Literal["checking", "skipped", "machine fault", "not repeated", "abandoned"]

_SUFFIX = ".json"


@dataclass(frozen=True)
class Spike:
    step: int
    found_at: int  # later than `step` if a row of skipped steps began there
    cause: Literal["spike", "divergence"]
    loss: float | None
    level: float | None  # the median of the losses before it
    checksum: int  # of all losses through `found_at`


@dataclass(frozen=True)
class LeftOut:
    """Where in the data a gap lies."""

    cursor: Document  # before it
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

    @property
    def unchecked(self) -> Recovery | None:
        """The one whose steps are being made again."""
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
    """From the newest sound file. A run that never had `on_spike` has none."""
    folder = _folder(directory)
    numbers = files.numbered(folder, _SUFFIX)
    for number in reversed(numbers):
        path = folder / f"{number}{_SUFFIX}"
        try:
            stored = documents.read(path) or {}
        except documents.Malformed:
            stored = {}
        if stored.pop("crc", None) == _checksum(stored):
            return Recoveries.from_json(stored)
        log.warning(f"{path} is damaged. Going on without it.")
    # A second file is written before any batch is left out, so a single one is no loss.
    if len(numbers) > 1:
        raise Refused(
            f"Every file in {folder} is damaged, so it is not known which batches this run leaves "
            "out. Put one back from a copy, or delete that folder to go on without them."
        )
    return Recoveries()


def write(directory: RunDirectory, attempt: int, recoveries: Recoveries) -> None:
    stored, folder = recoveries.to_json(), _folder(directory)
    files.make_folder(folder)
    documents.write(folder / f"{attempt}{_SUFFIX}", {**stored, "crc": _checksum(stored)})


def _folder(directory: RunDirectory) -> Path:
    return directory.path / "recoveries"


def _checksum(stored: Document) -> int:
    return zlib.crc32(json.dumps(stored, sort_keys=True).encode())
