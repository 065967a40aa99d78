"""The documents in one column of a CSV or TSV file."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxresume.data.prepare.bad_records import MAX_CHARACTERS, TOO_LONG, BadRecord
from jaxresume.data.prepare.fields import Field, T
from jaxresume.data.prepare.lines import TextFile, open_text
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage.streams import Readable

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udcfe"  # Decoded text never holds it.
_MOST_TITLE_ROWS = 10
_QUOTING_ADVICE = 'Put such a cell in quotes, and write a quote inside it as "".'


@dataclass(frozen=True)
class TableLayout:
    columns: list[str]
    lines_above: int  # a title, blank lines, or Excel's `sep=;`
    delimiter: str
    space_after_delimiter: bool
    quoted: bool = True


def find_layout(head: str, field: str) -> TableLayout | None:
    """The layout of the table that begins with `head`. None if no header names `field`."""
    lines = head.split("\n")
    wide = [layout for layout in _headers(lines, field) if _places(layout.columns, field)]
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    # With one column the delimiter is unknown, and a cell may hold any other one without quotes.
    if not wide and _places([lines[first].strip().strip('"')], field):
        return TableLayout([field], first, _NO_DELIMITER, False)
    return min(wide, key=lambda layout: (layout.lines_above, -len(layout.columns)), default=None)


def column_names(head: str, field: str) -> list[str]:
    """The most likely column names, for an error message."""
    found = min(
        _headers(head.split("\n"), field), key=lambda layout: layout.lines_above, default=None
    )
    names = found.columns if found else [head.strip().partition("\n")[0]]
    return [name[:40] for name in names[:30] if name]


def _places(columns: list[str], field: str) -> list[int]:
    """The columns named `field`; or, if there are none, those that differ only in case."""
    exact = [place for place, name in enumerate(columns) if name == field]
    return exact or [place for place, name in enumerate(columns) if name.lower() == field.lower()]


def _headers(lines: list[str], field: str) -> Iterator[TableLayout]:
    """For each delimiter, the first row that is neither blank nor a title in one cell."""
    for delimiter in _DELIMITERS:
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter)
        above = 0
        for row in itertools.islice(reader, _MOST_TITLE_ROWS + 1):
            names = [cell.strip().strip('"') for cell in row]
            # One name is enough if it is the field's: pandas gives its index column none.
            if len(names) > 1 and (sum(map(bool, names)) > 1 or _places(names, field)):
                spaced = all(cell.startswith(" ") for cell in row[1:])
                yield TableLayout(names, above, delimiter, spaced)
                break
            above = reader.line_num


def with_quoting_checked(layout: TableLayout, content: Readable, name: str) -> TableLayout:
    """The layout, with quoting turned off if a TSV file parses cleanly only without it.

    Excel quotes the cells of a TSV file. Google Sheets and most scripts write them as they are.
    """
    if layout.delimiter != "\t" and not (len(layout.columns) == 1 and ".tsv" in name.lower()):
        return layout

    def parses_cleanly(candidate: TableLayout) -> bool:
        with open_text(content, name) as text:
            try:
                return all(
                    isinstance(row, BadRecord) or len(row) == len(layout.columns)
                    for _, row in _rows(text, candidate, strict=True)
                )
            except Refused:
                return False

    plain = replace(layout, quoted=False)
    if parses_cleanly(layout) or not parses_cleanly(plain):
        return layout
    log.warning(f"{name} does not quote its cells as CSV does, so its quotes are kept as text")
    return plain


def read_column(text: TextFile, layout: TableLayout, field: Field[T]) -> Iterator[T | BadRecord]:
    places = {}
    for name in (field.name, *field.optional):
        if len(found := _places(layout.columns, name)) > 1:
            raise Refused(f"{text.name} has several columns named {name!r}. Rename all but one.")
        if found:
            places[name] = found[0]
    column = places[field.name]
    width = len(layout.columns)
    rows = _rows(text, layout)
    where, header = next(rows)
    if isinstance(header, BadRecord):
        raise Refused(str(header))
    warned = False
    for where, row in rows:
        if isinstance(row, BadRecord):
            yield row
        elif row == header and width > 1:
            continue  # Files that were joined with cat repeat their header.
        elif len(row) <= column or any(cell.strip() for cell in row[width:]):
            yield BadRecord(where, _other_width(len(row), width))
        else:
            if len(row) < width and not warned:
                warned = True
                log.warning(f"{where} is read, but {_other_width(len(row), width)}")
            yield field.read({name: row[at] for name, at in places.items() if at < len(row)}, where)


def _other_width(cells: int, width: int) -> str:
    return (
        f"the header has {width} cells, and this row has {cells}. Does a cell hold the delimiter "
        f"or a line break? {_QUOTING_ADVICE}"
    )


def _rows(
    text: TextFile, layout: TableLayout, strict: bool = False
) -> Iterator[tuple[str, list[str] | BadRecord]]:
    """Each row that is not empty, from the header on. With `strict`, a wrong quote is refused."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    # A line that cannot be decoded still goes to the parser, which must see its quotes.
    lines = itertools.islice(text.lines(check_encoding=False), layout.lines_above, None)
    faults: list[BadRecord] = []

    def checked_lines() -> Iterator[str]:
        for line in lines:
            if isinstance(line, BadRecord):
                raise Refused(str(line))
            if fault := text.fault(line):
                faults.append(BadRecord(text.where(), fault))
            yield f"{line}\n"

    reader = csv.reader(
        checked_lines(),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.space_after_delimiter,
        strict=True,
    )
    while True:
        first_line = reader.line_num + 1
        where = f"{text.name}, line {layout.lines_above + first_line}"
        faults.clear()
        try:
            row = next(reader, None)
        except csv.Error as error:
            # After an error in a later line of the row, nobody knows where the next row begins.
            if strict or reader.line_num > first_line:
                raise Refused(
                    f"{where}: a quote in this row is not closed where its cell ends, or the cell "
                    f"is {TOO_LONG}. The rows after it cannot be read, even with --skip-bad. "
                    f"{_QUOTING_ADVICE}"
                ) from error
            yield where, BadRecord(where, f"a cell has a stray quote. {_QUOTING_ADVICE}")
            continue
        if row is None:
            return
        if faults:
            yield where, faults[0]
        elif any(cell.strip() for cell in row):
            yield where, row
