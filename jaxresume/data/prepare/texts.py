"""The documents in a file of any kind."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Literal

from jaxresume import extras
from jaxresume.data.prepare import csv_records, json_records
from jaxresume.data.prepare.bad_records import BadRecord
from jaxresume.data.prepare.fields import DEFAULT_FIELD, Field, T, no_field, text_field
from jaxresume.data.prepare.inputs import Input
from jaxresume.data.prepare.lines import TextFile, read_head
from jaxresume.errors import Refused

Unit = Literal["line", "paragraph", "file"]

# A paragraph or a file that has grown to this many characters goes on as a new document.
CUT_AT = 1_000_000
_PARQUET_ROWS = 64


def read_documents(
    file: io.BufferedReader, source: Input, given_field: str | None, unit: Unit
) -> Iterator[str | BadRecord]:
    holds_strings = source.kind == "jsonl" and _is_array_of_strings(source)
    if source.kind != "text" and not holds_strings:
        field = DEFAULT_FIELD if given_field is None else given_field
        yield from read_records(file, source, text_field(field))
        return
    if holds_strings and given_field is not None:
        raise Refused(f"{source.name} is an array of strings, with no fields. Leave out --field.")
    with contextlib.closing(TextFile(file, source.name)) as text:
        if holds_strings:
            yield from json_records.read_strings(text)
        elif unit == "line":
            yield from (line for line in text.lines() if not isinstance(line, str) or line.strip())
        else:
            yield from _joined(text.lines(), unit)


def read_records(
    file: io.BufferedReader, source: Input, field: Field[T]
) -> Iterator[T | BadRecord]:
    """The documents in a file that is not plain text."""
    if source.kind == "parquet":
        yield from _parquet(file, source.name, field)
        return
    with contextlib.closing(TextFile(file, source.name)) as text:
        if source.kind == "csv":
            yield from _csv(text, source, field)
        elif json_records.is_array(read_head(source.path, source.name)):
            yield from json_records.read_json_array(text, field)
        else:
            yield from json_records.read_json_lines(text, field)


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


def _is_array_of_strings(source: Input) -> bool:
    head = read_head(source.path, source.name)
    return json_records.is_array(head) and json_records.holds_strings(head)


def _csv(text: TextFile, source: Input, field: Field[T]) -> Iterator[T | BadRecord]:
    layout = csv_records.find_layout(read_head(source.path, source.name), field.name)
    if layout is None:
        raise Refused(f"{source.name} has changed since this command began. Run it again.")
    layout = csv_records.with_quoting_checked(layout, source.path, source.name)
    return csv_records.read_column(text, layout, field)


def _parquet(file: io.BufferedReader, name: str, field: Field[T]) -> Iterator[T | BadRecord]:
    parquet = extras.require("pyarrow.parquet", "text", f"Reading {name}")
    arrow = extras.require("pyarrow", "text", f"Reading {name}")
    row = 1
    try:
        # By default it would hold a whole row group, which may be the whole file.
        table = parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        present = table.schema_arrow.names
        if field.name not in present:
            raise Refused(f"{name}: {no_field(field.name, present)}")
        wanted = [key for key in dict.fromkeys([field.name, *field.optional]) if key in present]
        for batch in table.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
            for values in zip(*batch.columns, strict=True):
                where, cells = f"{name}, row {row}", zip(batch.schema.names, values, strict=True)
                try:
                    record = {key: _without_nulls(cell.as_py()) for key, cell in cells}
                    yield field.read(record, where)
                except UnicodeDecodeError:
                    yield BadRecord(where, f"{field.name!r} is not valid UTF-8. Mend the row.")
                row += 1
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise Refused(
            f"{name}, row {row}: it is damaged, or no Parquet file ({error}). Fetch it again."
        ) from error


def _without_nulls(value: object) -> object:
    """Arrow gives each object the keys of all the others in its column, with null as the value."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], tuple):  # A map comes as pairs, and has only its own keys.
        return {key: _without_nulls(each) for key, each in value}
    return [_without_nulls(each) for each in value]
