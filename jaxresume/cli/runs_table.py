"""The table of runs, laid out for the terminal's width."""

import itertools
import re
import shutil
import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells

from jaxresume.cli.options import printable
from jaxresume.tools.runs import table
from jaxresume.tools.runs.reading import RunRow
from jaxresume.tools.runs.table import Column

_GAP = "  "
_NARROWEST = 40
_LONG = 24

# A column's title and then its cells, each as its lines.
Wrapped = list[list[str]]


def lines(rows: Sequence[RunRow], width: int | None = None) -> Iterator[str]:
    """Columns that do not fit go to another block below. A pipe gets one line for each run."""
    if width is None:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    width = max(_NARROWEST, width)
    names = Column("run", [row.name for row in rows])
    settings = table.settings(rows)
    # The short settings stand beside the best scores, which they explain.
    long = [column for column in settings if max(map(len, column.cells)) > _LONG]
    short = [column for column in settings if column not in long]
    columns = [*table.results(rows), *short, *table.last_metrics(rows), *long]
    whole = [_wrapped(column, sys.maxsize) for column in (names, *columns)]
    if _width_of(whole) <= width:
        yield from _block(whole)
    else:
        first = _wrapped(names, width * 2 // 5)
        room = width - _width_of([first]) - len(_GAP)
        blocks = [[first]]
        for column in (_wrapped(column, room, stacked=True) for column in columns):
            if _width_of([*blocks[-1], column]) > width:
                blocks.append([first])
            blocks[-1].append(column)
        for index, block in enumerate(blocks):
            if index:
                yield ""
            yield from _block(block)
    if notes := [line for note in table.notes(rows) for line in _wrap(note, width)]:
        yield from ["", *notes]


def _wrapped(column: Column, room: int, *, stacked: bool = False) -> Wrapped:
    """A `stacked` title takes two lines, if it is wider than its cells."""
    cells = [_wrap(cell, room) for cell in column.cells]
    title = [column.title]
    if stacked and cell_len(column.title) > _width_of([cells]):
        breaks = [found.end() for found in re.finditer("[ ./]", column.title)]
        at = min(breaks, key=lambda at: max(at, len(column.title) - at), default=0)
        title = [column.title[:at].rstrip(), column.title[at:]]
    return [[line for part in title for line in _wrap(part, room)], *cells]


def _wrap(text: str, room: int) -> list[str]:
    """Breaks after a space or a slash where it can. Wide characters count twice."""
    wrapped = [""]
    for word in re.split("(?<=[ /])", re.sub("[\n\t]", " ", printable(text))):
        for piece in [word] if cell_len(word) <= room else chop_cells(word, room):
            if cell_len(wrapped[-1] + piece.rstrip()) > room:
                wrapped.append("")
            wrapped[-1] += piece
    return [line.rstrip() for line in wrapped if line.strip()]


def _width_of(block: Sequence[Wrapped]) -> int:
    widths = (max((cell_len(x) for cell in column for x in cell), default=0) for column in block)
    return sum(widths) + len(_GAP) * (len(block) - 1)


def _block(block: Sequence[Wrapped]) -> Iterator[str]:
    widths = [_width_of([column]) for column in block]
    titles, *rows = zip(*block, strict=True)
    height = max(map(len, titles))
    for cells in ([[""] * (height - len(title)) + title for title in titles], *rows):
        for line in itertools.zip_longest(*cells, fillvalue=""):
            pairs = zip(line, widths, strict=True)
            yield _GAP.join(x + " " * (width - cell_len(x)) for x, width in pairs).rstrip()
