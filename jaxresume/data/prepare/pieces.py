"""Stretches of a file that a worker can read by themselves. Each gives its entries in order.

An entry is a document, a record that makes one, or a bad record. A bookmark counts entries, so how
a file is cut into pieces changes nothing that is stored.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from jaxresume.data.prepare import json_records
from jaxresume.data.prepare.bad_records import BadRecord
from jaxresume.data.prepare.conversations import ChatRecord
from jaxresume.data.prepare.fields import Field
from jaxresume.data.prepare.lines import Block

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

Unit = Literal["line", "paragraph", "file"]
Entry = str | ChatRecord | BadRecord
AnyField = Field[str | ChatRecord]

# A paragraph or a file that has grown to this many characters continues as a new document.
CUT_AT = 1_000_000


@dataclass(frozen=True)
class Lines:
    """Plain text that holds whole documents, or JSON Lines."""

    block: Block
    form: Unit | Literal["json"]

    @property
    def where(self) -> str:
        return f"{self.block.name}, line {self.block.first_line}"

    @property
    def size(self) -> int:
        return len(self.block.text)

    def count(self) -> int:
        return sum(1 for _ in self._texts())

    def entries(self, field: AnyField) -> Iterator[Entry]:
        if self.form == "json":
            return json_records.read_json_lines(self.block.open(), field)
        return self._texts()

    def _texts(self) -> Iterator[str | BadRecord]:
        lines = self.block.open().lines()
        if self.form == "paragraph" or self.form == "file":
            return joined(lines, self.form)
        return (line for line in lines if not isinstance(line, str) or line.strip())


@dataclass(frozen=True)
class Rows:
    """Rows of a Parquet file, still in Arrow's form."""

    name: str
    first_row: int
    batches: Sequence["pyarrow.RecordBatch"]
    size: int

    @property
    def where(self) -> str:
        return f"{self.name}, row {self.first_row}"

    def count(self) -> int:
        return sum(map(len, self.batches))

    def entries(self, field: AnyField) -> Iterator[Entry]:
        row = self.first_row
        for batch in self.batches:
            keys = batch.schema.names
            for values in zip(*batch.columns, strict=True):
                where, cells = f"{self.name}, row {row}", zip(keys, values, strict=True)
                try:
                    record = {key: _without_nulls(cell.as_py()) for key, cell in cells}
                    yield field.read(record, where)
                except UnicodeDecodeError:
                    yield BadRecord(where, f"{field.name!r} is not valid UTF-8. Correct the row.")
                row += 1


@dataclass(frozen=True)
class Parsed:
    """Entries of a file in which only a parser can tell where the next one begins."""

    where: str
    parsed: Sequence[Entry]
    size: int

    def count(self) -> int:
        return len(self.parsed)

    def entries(self, field: AnyField) -> Iterator[Entry]:
        return iter(self.parsed)


Piece = Lines | Rows | Parsed


def joined(lines: Iterable[str | BadRecord], unit: Unit) -> Iterator[str | BadRecord]:
    """Join lines into paragraphs or whole files, without the blank lines at either end."""
    kept: list[str] = []
    size = 0
    for line in lines:
        if isinstance(line, BadRecord):
            yield line
            continue
        blank = not line.strip()
        if kept and (size >= CUT_AT or (blank and unit == "paragraph")):
            yield "\n".join(kept).rstrip("\n")
            kept, size = [], 0
        if kept or not blank:
            kept.append("" if blank else line)
            size += len(kept[-1]) + 1
    if kept:
        yield "\n".join(kept).rstrip("\n")


def _without_nulls(value: object) -> object:
    """Drop the null keys that Arrow adds to give all objects of a column the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], tuple):  # A map comes as pairs, and has only its own keys.
        return {key: _without_nulls(each) for key, each in value}
    return [_without_nulls(each) for each in value]
