"""What the checkpoint commands print."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxresume.cli.options import printable
from jaxresume.messages import size

if TYPE_CHECKING:
    from jaxresume.run.checkpoints import Checkpoint
    from jaxresume.tools.diff import Diff, Difference
    from jaxresume.tools.export import Export
    from jaxresume.tools.inspect import Inspection
    from jaxresume.tools.verify import Verification

_NO_DIGESTS = "It has no digests, so changed values cannot be detected."


def checkpoints(found: list[Checkpoint]) -> Iterator[str]:
    if not found:
        yield "no checkpoints yet"
        return
    rows = [
        [
            row.step,
            row.epoch,
            row.offset,
            row.time and time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(row.time)),
            row.bytes and size(row.bytes),
            row.frozen and row.frozen.rpartition("/")[2],
            row.saved_for and ", ".join(row.saved_for),
            None if row.kept_for is None else ", ".join(row.kept_for) or "to be pruned",
            ", ".join(f"{name} {_cell(value)}" for name, value in row.metrics.items()) or None,
            row.problem,
        ]
        for row in found
    ]
    heads = [">step", ">epoch", ">offset", "time (UTC)", ">size", "frozen", "saved for"]
    yield from _table([*heads, "kept for", "metrics", "damage"], rows)
    for path, count in {row.frozen: row.frozen_bytes for row in found if row.frozen_bytes}.items():
        yield printable(
            f"{path}: {size(count)} of frozen leaves, stored once and not counted above"
        )


def inspection(result: Inspection) -> Iterator[str]:
    rows = []
    for leaf in result.leaves:
        values = vars(leaf.statistics).values() if leaf.statistics else [None] * 5
        frozen = "yes" if leaf.frozen else None
        rows.append([leaf.name, leaf.dtype, leaf.shape, size(leaf.bytes), frozen, *values])
    heads = ["leaf", "dtype", "shape", ">size", "frozen"]
    heads += [">min", ">max", ">mean", ">std", ">not finite"]
    yield printable(result.path)
    yield from _table(heads, rows)
    yield f"{_leaves(len(rows))}, {result.elements:,} elements, {size(result.bytes)}"
    iterator = {} if result.iterator is None else {"iterator": result.iterator}
    for name, value in [*result.strings.items(), *iterator.items(), *result.items.items()]:
        text = json.dumps(value, ensure_ascii=False)
        yield printable(f"{name}: {text if len(text) <= 400 else text[:400] + '... (see --json)'}")


def verification(result: Verification) -> Iterator[str]:
    for verdict in [*result.frozen, *result.checkpoints]:
        path, count = printable(verdict.path), _leaves(verdict.leaves)
        if verdict.problems:
            yield f"{path}: DAMAGED"
            yield from (f"  {printable(problem.what)}" for problem in verdict.problems)
        elif verdict.checked == "digests":
            yield f"{path}: OK, its files and {count} match their digests"
        else:
            yield f"{path}: {count} read. {_NO_DIGESTS}"


def diff(result: Diff) -> Iterator[str]:
    yield printable(f"A: {result.a}\nB: {result.b}")
    if not result.differences:
        yield f"the same, bit for bit, in {_leaves(result.leaves)}"
        return
    heads = ["leaf", ">changed", ">max abs", ">relative", "type"]
    yield from _table(heads, [_difference(each) for each in result.differences])
    yield f"different in {len(result.differences)} of {_leaves(result.leaves)}"


def export(result: Export) -> Iterator[str]:
    what = f"{_leaves(result.leaves)} ({size(result.bytes)})"
    yield printable(f"wrote {what} of {result.path} to {result.out}")
    if result.checked != "digests":
        yield f"The checkpoint was readable. {_NO_DIGESTS}"


def _difference(leaf: Difference) -> list[object]:
    if leaf.a is None or leaf.b is None:
        note = f"{leaf.a or leaf.b}, only in {'A' if leaf.a else 'B'}"
    else:
        note = leaf.a if leaf.a == leaf.b else f"{leaf.a} in A, {leaf.b} in B"
    if (far := leaf.distance) is None:
        return [leaf.name, None, None, None, note]
    gaps = ("not finite" if gap is None else gap for gap in (far.max_abs, far.relative))
    return [leaf.name, f"{far.changed:,} of {far.elements:,}", *gaps, note]


def _leaves(count: int) -> str:
    return "1 leaf" if count == 1 else f"{count} leaves"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "-" if value is None else printable(value)


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """A head that starts with > aligns its column right. Columns with no value are left out."""
    columns = []
    for head, *values in zip(heads, *rows, strict=True):
        if any(value is not None for value in values):
            cells = [head.removeprefix(">"), *map(_cell, values)]
            pad = str.rjust if head.startswith(">") else str.ljust
            width = max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
    return ("  ".join(line).rstrip() for line in zip(*columns, strict=True))
