"""The documents in a file of any kind."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Literal

from jaxresume import extras
from jaxresume.data.prepare import csv_records, json_records
from jaxresume.data.prepare.bad_records import BadRecord, as_text
from jaxresume.data.prepare.inputs import Input
from jaxresume.data.prepare.kinds import DEFAULT_FIELD
from jaxresume.data.prepare.lines import TextFile, read_head
from jaxresume.errors import Refused

Unit = Literal["line", "paragraph", "file"]

# A paragraph or a file that has grown to this many characters goes on as a new document.
CUT_AT = 1_000_000
_PARQUET_ROWS = 64


def read_documents(
    file: io.BufferedReader, source: Input, given_field: str | None, unit: Unit
) -> Iterator[str | BadRecord]:
    field = DEFAULT_FIELD if given_field is None else given_field
    if source.kind == "parquet":
        yield from _parquet(file, source.name, field)
        return
    with contextlib.closing(TextFile(file, source.name)) as text:
        if source.kind == "jsonl":
            yield from _json(text, source, field, field_is_given=given_field is not None)
        elif source.kind == "csv":
            yield from _csv(text, source, field)
        elif unit == "line":
            yield from (line for line in text.lines() if not isinstance(line, str) or line.strip())
        else:
            yield from _joined(text.lines(), unit)


def _joined(lines: Iterable[str | BadRecord], unit: Unit) -> Iterator[str | BadRecord]:
    """Blank lines at either end of a document are no part of it."""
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


def _json(
    text: TextFile, source: Input, field: str, field_is_given: bool
) -> Iterator[str | BadRecord]:
    head = read_head(source.path, source.name)
    if not json_records.is_array(head):
        return json_records.read_json_lines(text, field)
    if not json_records.holds_strings(head):
        return json_records.read_json_array(text, field)
    if field_is_given:
        raise Refused(f"{source.name} is an array of strings, with no fields. Leave out --field.")
    return json_records.read_json_array(text, None)


def _csv(text: TextFile, source: Input, field: str) -> Iterator[str | BadRecord]:
    layout = csv_records.find_layout(read_head(source.path, source.name), field)
    if layout is None:
        raise Refused(f"{source.name} has changed since this command began. Run it again.")
    layout = csv_records.with_quoting_checked(layout, source.path, source.name)
    return csv_records.read_column(text, layout, field)


def _parquet(file: io.BufferedReader, name: str, field: str) -> Iterator[str | BadRecord]:
    parquet = extras.require("pyarrow.parquet", "text", f"Reading {name}")
    arrow = extras.require("pyarrow", "text", f"Reading {name}")
    row = 1
    try:
        # By default it would hold a whole row group, which may be the whole file.
        table = parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        if field not in table.schema_arrow.names:
            raise Refused(f"{name}: {json_records.no_field(field, table.schema_arrow.names)}")
        for batch in table.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False):
            for value in batch.column(0):
                where = f"{name}, row {row}"
                try:
                    yield as_text(value.as_py(), where, field)
                except UnicodeDecodeError:
                    yield BadRecord(where, f"{field!r} is not valid UTF-8. Mend the row.")
                row += 1
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise Refused(
            f"{name}, row {row}: it is damaged, or no Parquet file ({error}). Fetch it again."
        ) from error
