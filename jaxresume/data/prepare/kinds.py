"""Which reader a file needs: by its name, by its content, and by the flags that were given."""

import os
from typing import Literal

from jaxresume.data.prepare import csv_records, json_records
from jaxresume.data.prepare.fields import DEFAULT_FIELD, chat_hint, no_field
from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.streams import Readable

# These names are stored in prepare.json. "jsonl" also covers a JSON array.
Kind = Literal["text", "jsonl", "csv", "parquet"]

RECORD_SUFFIXES: dict[str, Kind] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
TABLE_SUFFIXES = (".csv", ".tsv")
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_PARQUET_MARK = b"PAR1"
_ASK_FOR_FIELD = "Give --field to read one field of each record, or --document to keep it as it is."


def suffix(name: str) -> str:
    """The file's suffix in lower case, ignoring a compression's: ".jsonl" for a.JSONL.gz."""
    stem, last = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if last in _COMPRESSED else last


def is_parquet(name: str, content: Readable) -> bool:
    if suffix(name) == ".parquet":
        return True
    with files.reading(content.path), content.open(request=0) as file:
        if file.read(len(_PARQUET_MARK)) != _PARQUET_MARK:
            return False
        file.seek(-len(_PARQUET_MARK), os.SEEK_END)
        return file.read() == _PARQUET_MARK


def kind_of_text(
    name: str, head: str, field: str | None, document: str | None
) -> tuple[Kind, str | None]:
    """The kind, and a warning if the file is read as plain text but seems to hold records."""
    if kind := RECORD_SUFFIXES.get(suffix(name)):
        return kind, None
    if (field is None and document) or not head.strip():
        return "text", None
    if json_records.begins_with_object(head):
        if field is not None:
            return "jsonl", None
        return "text", f"{name} looks like JSON, but is read as plain text. {_ASK_FOR_FIELD}"
    wanted = DEFAULT_FIELD if field is None else field
    layout = csv_records.find_layout(head, wanted)
    if suffix(name) not in TABLE_SUFFIXES:
        # Excel's "Unicode Text" is a table with the suffix .txt.
        if not (layout and len(layout.columns) > 1):
            return "text", None
        if field is not None:
            return "csv", None
        return "text", f"{name} looks like a table, but is read as plain text. {_ASK_FOR_FIELD}"
    if layout:
        return "csv", None
    columns = csv_records.column_names(head, wanted)
    if field is not None:
        raise Refused(f"{name}, in its header: {no_field(field, columns)}")
    hint = chat_hint(wanted, columns)
    return "text", (
        f"{name} has no column {DEFAULT_FIELD!r}, so each whole line is a document, the first one "
        f"too. To read one column, give --field. Its first row has: {', '.join(columns)}."
        f"{f' {hint}' if hint else ''}"
    )
