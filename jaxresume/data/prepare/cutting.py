"""Cut a file of any kind into pieces. This runs in the main process, so it parses little."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxresume import extras
from jaxresume.data.prepare import csv_records, json_records, shares
from jaxresume.data.prepare.bad_records import BadRecord
from jaxresume.data.prepare.fields import no_field
from jaxresume.data.prepare.inputs import Input
from jaxresume.data.prepare.lines import Block, TextFile, read_head
from jaxresume.data.prepare.pieces import AnyField, Entry, Lines, Parsed, Piece, Rows, Unit, joined
from jaxresume.data.prepare.request import Request
from jaxresume.errors import Refused
from jaxresume.storage import files

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

PIECE_CHARACTERS = 2**18
_PIECE_ENTRIES = 4096
_PARQUET_ROWS = 64

# Each piece with the number of the file's bytes that have been read.
_Pieces = Iterator[tuple[Piece, int]]


@dataclass(frozen=True)
class Selection:
    """The entries of a piece that are to be tokenized."""

    piece: Piece
    start: int
    stop: int | None
    bytes_read: int  # of the file's share


def cut(source: Input, request: Request, skip: int) -> Iterator[Selection]:
    """The pieces of the file's share, without its first `skip` entries."""
    with files.reading(source.file.path):
        if source.kind == "parquet":
            yield from _of_parquet(source, request.reader, skip)
        elif source.is_whole:
            yield from _select(source, _of_text(source, request), skip)
        elif (lines := _whole_lines(source, request)) is not None:
            yield from _select(source, _of_text(source, request, lines), skip)
        else:
            # Divide by count: a decompressor's position in its input differs between versions.
            own = shares.among(sum(x.count() for x, _ in _of_text(source, request)), source)
            yield from _select(source, _of_text(source, request), own.start + skip, own.stop)


def _select(
    source: Input, pieces: _Pieces, start: int, stop: int | None = None
) -> Iterator[Selection]:
    """The entries from `start` to `stop`. A piece is counted only if it may hold one of the two."""
    if stop is not None and stop <= start:
        return
    for piece, offset in pieces:
        count = piece.count() if start or stop is not None else None
        if count is None or start < count:
            read = min(max(offset - source.share.start, 0), len(source.share))
            yield Selection(piece, start, stop, read)
        start = max(start - (count or 0), 0)
        if stop is not None and (stop := stop - (count or 0)) <= 0:
            return


def _whole_lines(source: Input, request: Request) -> range | None:
    if source.kind == "text" and request.unit != "file":
        return shares.whole_lines(source, paragraphs=request.unit == "paragraph")
    is_json_lines = source.kind == "jsonl" and source.json_shape == "lines"
    return shares.whole_lines(source, paragraphs=False) if is_json_lines else None


def _of_text(source: Input, request: Request, part: range | None = None) -> _Pieces:
    with source.content.open(part) as file:
        if part is None:
            text = TextFile.from_start(file, source.name)
        else:
            text = TextFile.from_plain(file, shares.name_from(source.name, part.start), "utf-8")
        with contextlib.closing(text):
            for piece in _pieces_of(text, source, request):
                yield piece, file.tell()


def _pieces_of(text: TextFile, source: Input, request: Request) -> Iterator[Piece]:
    field, shape = request.reader, source.json_shape
    if source.kind == "text":
        return _of_plain_text(text, request.unit or "line")
    if source.kind == "csv":
        return _grouped(_column(text, source, field), text.where)
    if shape == "lines":
        return (Lines(block, "json") for block in text.blocks(PIECE_CHARACTERS))
    if shape != "strings" or request.tokenizer.chat:
        return _grouped(json_records.read_json_array(text, field, shape == "wrapped"), text.where)
    if request.field is not None:
        raise Refused(f"{source.name} is an array of strings, with no fields. Leave out --field.")
    return _grouped(json_records.read_strings(text), text.where)


def _of_plain_text(text: TextFile, unit: Unit) -> Iterator[Piece]:
    blocks = text.blocks(PIECE_CHARACTERS, whole_paragraphs=unit == "paragraph")
    for block in blocks:
        if unit == "line" or block.ends_file or (unit == "paragraph" and block.ends_paragraph):
            yield Lines(block, unit)
        else:
            yield from _of_long_documents(itertools.chain([block], blocks), unit)


def _of_long_documents(blocks: Iterable[Block], unit: Unit) -> Iterator[Piece]:
    """Pieces of documents that are longer than a block."""
    # No worker could join these lines: where a document is split depends on where it began.
    blocks = iter(blocks)
    current = next(blocks).open()

    def lines() -> Iterator[str | BadRecord]:
        nonlocal current
        yield from current.lines()
        for block in blocks:
            yield from (current := block.open()).lines()

    return _grouped(joined(lines(), unit), lambda: current.where())


def _column(text: TextFile, source: Input, field: AnyField) -> Iterator[Entry]:
    layout = csv_records.find_layout(read_head(source.content, source.name), field.name)
    if layout is None:
        raise Refused(f"{source.name} has changed since this command began. Run it again.")
    layout = csv_records.with_quoting_checked(layout, source.content, source.name)
    return csv_records.read_column(text, layout, field)


def _grouped(entries: Iterable[Entry], where: Callable[[], str]) -> Iterator[Parsed]:
    group: list[Entry] = []
    start, size = where(), 0
    try:
        for entry in entries:
            group.append(entry)
            if not isinstance(entry, BadRecord):
                size += len(entry if isinstance(entry, str) else entry.spelled)
            if size >= PIECE_CHARACTERS or len(group) == _PIECE_ENTRIES:
                yield Parsed(start, group, size)
                group, start, size = [], where(), 0
    except Refused:
        yield Parsed(start, group, size)  # A bad record in it comes first, and is reported first.
        raise
    if group:
        yield Parsed(start, group, size)


def _of_parquet(source: Input, field: AnyField, skip: int) -> Iterator[Selection]:
    name = source.name
    parquet = extras.require("pyarrow.parquet", "text", f"Reading {name}")
    arrow = extras.require("pyarrow", "text", f"Reading {name}")
    row = 0

    def pieces(batches: Iterable["pyarrow.RecordBatch"], rows: int) -> _Pieces:
        nonlocal row
        first, group, size = row, [], 0
        for batch in itertools.chain(batches, [None]):
            if batch is not None:
                group.append(batch)
                row, size = row + len(batch), size + batch.get_total_buffer_size()
            if group and (batch is None or size >= PIECE_CHARACTERS):
                yield Rows(name, first + 1, group, size), source.file.size * row // max(rows, 1)
                first, group, size = row, [], 0

    try:
        with source.content.open(request=0) as file:
            # By default it would hold a whole row group, which may be the whole file.
            table = parquet.ParquetFile(
                file, buffer_size=2**21, pre_buffer=False, page_checksum_verification=True
            )
            present = table.schema_arrow.names
            if field.name not in present:
                raise Refused(f"{name}: {no_field(field.name, present)}")
            wanted = [key for key in dict.fromkeys([field.name, *field.optional]) if key in present]
            counts = (table.metadata.row_group(x).num_rows for x in range(table.num_row_groups))
            edges = [0, *itertools.accumulate(counts)]
            own = shares.among(edges[-1], source)[skip:]
            spans = enumerate(itertools.pairwise(edges))
            if groups := [x for x, (a, b) in spans if max(a, own.start) < min(b, own.stop)]:
                row = first = edges[groups[0]]
                read = functools.partial(
                    table.iter_batches, _PARQUET_ROWS, columns=wanted, use_threads=False
                )
                # Group by group, so that the pieces are the same wherever a rerun begins.
                found = itertools.chain.from_iterable(
                    pieces(read(row_groups=[x]), edges[-1]) for x in groups
                )
                yield from _select(source, found, own.start - first, own.stop - first)
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise Refused(
            f"{name}, row {row + 1}: it is damaged, or no Parquet file ({error}). Fetch it again."
        ) from error
