"""A row of the history, and the one place that turns it into a journal's line and back."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from jaxresume.checkpoint.facts import EarlyStoppingState
from jaxresume.run.directory import journal
from jaxresume.run.directory.lines import Line, Unchecked
from jaxresume.storage.files import Path

Metrics = Mapping[str, float | None]  # None stands for a value that is not finite

_ALWAYS = ("step", "epoch", "offset", "examples", "batch", "records", "loss", "skipped", "time")


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    early_stopping: EarlyStoppingState | None = None
    data: str = ""  # a digest of the data that was evaluated, if known
    finished: bool = False  # Whether this evaluation finished the run.
    changed_state: bool = False
    sets: Mapping[str, str] = field(default_factory=dict)  # as `data`, for each named set

    @classmethod
    def from_line(cls, line: Line) -> "Evaluation | None":
        if "eval" not in line:
            return None
        return cls(
            line["eval"],
            EarlyStoppingState(**line["standing"]) if "standing" in line else None,
            line.get("eval_data", ""),
            line.get("finished", False),
            line.get("eval_changed_state", False),
            line.get("eval_sets", {}),
        )

    def to_line(self, step: int) -> Line:
        optional = {
            "standing": self.early_stopping and asdict(self.early_stopping),
            "eval_data": self.data,
            "eval_sets": self.sets,
            "finished": self.finished,
            "eval_changed_state": self.changed_state,
        }
        return {"step": step, "eval": self.metrics} | {k: x for k, x in optional.items() if x}


class Speed(NamedTuple):
    examples_per_second: float
    tokens_per_second: float | None = None
    mfu: float | None = None  # the model's operations, as a share of the devices' peak

    @classmethod
    def from_line(cls, line: Line) -> "Speed | None":
        if not (speed := line.get("speed")):
            return None
        get = speed.get
        return cls(get("examples_per_second"), get("tokens_per_second"), get("mfu"))

    def known(self) -> dict[str, float]:
        pairs = zip(self._fields, self, strict=True)
        return {name: float(f"{value:.5g}") for name, value in pairs if value is not None}


# Not frozen, because that makes a row several times slower to build, and a run has millions.
@dataclass(slots=True)
class Row:
    step: int
    epoch: int  # with `offset`, the place of the batch's first example
    offset: int
    examples: int  # so far
    batch: str  # a digest of its bytes
    records: str  # a digest of its record numbers
    loss: float | None
    skipped: bool
    time: float
    metrics: Metrics | None = None
    epoch_loss: float | None = None
    replay: str | None = None  # how it compared with an earlier run of the same step
    evaluation: Evaluation | None = None
    speed: Speed | None = field(default=None, compare=False)
    has_checksum: bool = field(default=True, compare=False)

    @classmethod
    def from_line(cls, line: Line) -> "Row | None":
        """None for a line that is no row itself, such as an evaluation."""
        if "batch" not in line:
            return None
        return cls(
            line["step"],
            line["epoch"],
            line["offset"],
            line["examples"],
            line["batch"],
            line["records"],
            line["loss"],
            line["skipped"],
            line["time"],
            line.get("metrics"),
            line.get("epoch_loss"),
            line.get("replay"),
            Evaluation.from_line(line),
            Speed.from_line(line),
            not isinstance(line, Unchecked),
        )

    def to_line(self) -> Line:
        line = {key: getattr(self, key) for key in _ALWAYS}
        optional = {
            "metrics": self.metrics,
            "epoch_loss": self.epoch_loss,
            "replay": self.replay,
            "speed": self.speed and self.speed.known(),
        }
        line |= {key: value for key, value in optional.items() if value is not None}
        return line | self.evaluation.to_line(self.step) if self.evaluation else line


def read_rows(folder: Path, first: int = 0, last: int | None = None) -> Iterator[Row]:
    """The rows that one attempt wrote, without their evaluations."""
    return filter(None, map(Row.from_line, journal.read(folder, first, last)))
