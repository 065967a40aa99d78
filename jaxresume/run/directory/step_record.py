"""What an attempt records of its step's code, and how that compared with the checkpoint's."""

from dataclasses import asdict, dataclass
from typing import Literal

from jaxresume.storage.documents import Document

# The record is this entry of the environment, so both the attempt and its checkpoints have it.
KEY = "step"


@dataclass(frozen=True)
class CodeCheck:
    """How a resume's step compared with the one that made the checkpoint."""

    verdict: Literal["same", "changed", "changed with consent", "not compared"]
    detail: str = ""

    @property
    def is_change(self) -> bool:
        return self.verdict in ("changed", "changed with consent")

    def __str__(self) -> str:
        if self.verdict == "same":
            return "the step's code is the same"
        if self.verdict == "not compared":
            return f"the step's code was not compared: {self.detail}"
        how = (
            "with consent"
            if self.verdict == "changed with consent"
            else "so the resume is NOT EXACT"
        )
        return f"the step's code had changed, {how}: {self.detail}"


@dataclass(frozen=True)
class Computation:
    """A traced function, by its digests."""

    digest: str
    without_arrays: str  # leaves out the values of the floating-point arrays that it closes over
    operations: str  # the names of its primitives, with spaces between them


@dataclass(frozen=True)
class StepRecord:
    """The digests of one attempt's step.

    Attributes:
        whole: The digest of the step as this attempt ran it, on its mesh and its first batch.
        parts: The user's code, traced for no particular mesh. If that failed, the whole step.
        batch: The shape and type of each leaf of the batch that `parts` were traced with.
        traced_with: What else decides those traces, beside the environment and the settings.
        check: None where there was nothing to compare with.
    """

    whole: str
    parts: dict[str, Computation]
    batch: list[tuple[list[int], str]]
    traced_with: dict[str, str]
    check: CodeCheck | None = None

    @property
    def digests(self) -> dict[str, str]:
        return {name: part.digest for name, part in self.parts.items()}

    def to_json(self) -> Document:
        return {**asdict(self), "batch": [list(leaf) for leaf in self.batch]}

    @classmethod
    def of(cls, environment: Document) -> "StepRecord | None":
        """The record in `environment`. None if it has no record that this version can read."""
        try:
            stored = environment[KEY]
            return cls(
                stored["whole"],
                {name: Computation(**part) for name, part in stored["parts"].items()},
                [(shape, dtype) for shape, dtype in stored["batch"]],
                dict(stored["traced_with"]),
                CodeCheck(**stored["check"]) if stored["check"] else None,
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
