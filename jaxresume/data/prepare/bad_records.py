"""Records that cannot be used. The first one is an error, unless --skip-bad is given."""

from dataclasses import dataclass

MAX_CHARACTERS = 10_000_000
TOO_LONG = f"longer than the limit of {MAX_CHARACTERS:,} characters"


@dataclass(frozen=True)
class BadRecord:
    """Stands in for a document. The records after it can still be read."""

    where: str
    problem: str

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"


@dataclass(frozen=True)
class Skipped:
    count: int = 0
    first: str | None = None

    def __add__(self, later: "Skipped") -> "Skipped":
        return Skipped(self.count + later.count, self.first or later.first)

    def __str__(self) -> str:
        records = "1 bad record" if self.count == 1 else f"{self.count:,} bad records"
        return f"skipped {records}. The first is {self.first}"


NONE_SKIPPED = Skipped()


def as_text(value: object, where: str, field: str) -> str | BadRecord:
    """The value of a record's field, if it is text that can be tokenized."""
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        advice = "Correct the record, or give another --field."
        return BadRecord(where, f"{field!r} is {found}, not text. {advice}")
    if len(value) > MAX_CHARACTERS:
        return BadRecord(where, f"{field!r} is {TOO_LONG}. Split it into several records.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = f"half of a surrogate pair, {value[error.start]!a}"
        return BadRecord(where, f"{field!r} has {half}, which is no character. Remove it.")
    return value
