"""The documents in a text, JSON Lines or Parquet file."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Literal

from jaxresume import extras
from jaxresume.errors import Refused, suggest
from jaxresume.tools.prepare.inputs import Input
from jaxresume.tools.prepare.lines import MAX_CHARACTERS, read_lines

Unit = Literal["line", "paragraph", "file"]
Lines = Iterable[tuple[int, str]]

# A paragraph or a file that has grown to this many characters goes on as a new document.
CUT_AT = 1_000_000
_PARQUET_ROWS = 64


def read_documents(file: io.BufferedReader, source: Input, field: str, unit: Unit) -> Iterator[str]:
    if source.kind == "parquet":
        return _parquet(file, source.name, field)
    lines = read_lines(file, source.name)
    if source.kind == "jsonl":
        return _json_lines(lines, source.name, field)
    return (line for _, line in lines if line.strip()) if unit == "line" else _joined(lines, unit)


def _joined(lines: Lines, unit: Unit) -> Iterator[str]:
    """Blank lines at either end of a document are no part of it."""
    kept: list[str] = []
    size = 0
    for _, line in lines:
        blank = not line.strip()
        if kept and (size >= CUT_AT or (blank and unit == "paragraph")):
            yield "\n".join(kept).rstrip("\n")
            kept, size = [], 0
        if kept or not blank:
            kept.append("" if blank else line)
            size += len(kept[-1]) + 1
    if kept:
        yield "\n".join(kept).rstrip("\n")


def _json_lines(lines: Lines, name: str, field: str) -> Iterator[str]:
    shape = f'Each line must be one JSON object, such as {{"{field}": "..."}}.'
    for number, line in lines:
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise Refused(f"{where}: bad JSON ({cause}). {shape}") from None
        except (ValueError, RecursionError) as error:
            raise Refused(f"{where}: bad JSON ({error}). {shape}") from None
        if not isinstance(record, dict):
            raise Refused(f"{where}: it holds a {type(record).__name__}. {shape}")
        if field not in record:
            raise _no_field(where, field, record)
        yield _checked(record[field], where, field)


def _parquet(file: io.BufferedReader, name: str, field: str) -> Iterator[str]:
    parquet = extras.require("pyarrow.parquet", "text", f"Reading {name}")
    arrow = extras.require("pyarrow", "text", f"Reading {name}")
    row = 1
    try:
        # By default it would hold a whole row group, which may be the whole file.
        table = parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        if field not in table.schema_arrow.names:
            raise _no_field(name, field, table.schema_arrow.names)
        for batch in table.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False):
            for value in batch.column(0):
                yield _checked(value.as_py(), f"{name}, row {row}", field)
                row += 1
    except UnicodeDecodeError:
        raise Refused(f"{name}, row {row}: {field!r} is not valid UTF-8. Mend the row.") from None
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise Refused(
            f"{name}, row {row}: it is damaged, or no Parquet file ({error}). Fetch it again."
        ) from error


def _checked(value: object, where: str, field: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise Refused(
            f"{where}: {field!r} is {found}, not text. Mend the record, or give another --field."
        )
    if len(value) > MAX_CHARACTERS:
        raise Refused(
            f"{where}: {field!r} is longer than the limit of {MAX_CHARACTERS:,} characters. "
            "Split it into several records."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise Refused(
            f"{where}: {field!r} has half of a surrogate pair, {value[error.start]!a}, which is "
            "no character. Remove it."
        ) from None
    return value


def _no_field(where: str, field: str, present: Iterable[str]) -> Refused:
    return Refused(
        f"{where}: there is no field {field!r}. --field names the one that holds the text. "
        f"{suggest(field, present)}"
    )
