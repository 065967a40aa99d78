"""Which documents share a record. The plan is a stored format: see docs/reference/formats.md.

Documents that fit a record are packed by their lengths alone. A pattern is a list of lengths that
fills a record well, and it is repeated for as long as there are documents of those lengths, so the
work depends on the record's width, not on the number of documents.

Longer documents are laid end to end, as "the overflow". It fills the largest gaps that the patterns
leave, and then records of its own. Successive cuts share a token, so no prediction is lost.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.sampler import IndexSampler
from jaxresume.data.tokens.ends import Ends

Numbers = NDArray[np.int64]

_CHUNK = 2**20
# Gaps stay empty once they add up to 1/200 of the tokens, since filling a gap cuts a document.
_TOKENS_PER_PADDING = 200


@dataclass(frozen=True)
class Plan:
    by_length: np.ndarray  # [documents], the shortest first; the overflow last, in its own order
    overflow: Numbers  # [long documents + 1], where each starts in the overflow
    first_record: Numbers  # [patterns + 1]
    first_slot: Numbers  # [patterns + 1]
    fill: Numbers  # [patterns], the overflow tokens in each of its records
    fill_start: Numbers  # [patterns], where its first record's start in the overflow
    slots: Numbers  # [slots], the place in `by_length` of the document in the first record

    def __len__(self) -> int:
        return int(self.first_record[-1])

    @property
    def whole_documents(self) -> int:
        """How many documents fit a record."""
        return int(np.diff(self.first_record) @ np.diff(self.first_slot))


@dataclass(frozen=True)
class Pieces:
    """Runs of tokens, as arrays of [records, pieces]. A length of 0 is no piece."""

    documents: Numbers
    starts: Numbers
    lengths: Numbers


@dataclass(frozen=True)
class _Pattern:
    lengths: list[int]
    records: int


def make_plan(ends: Ends, width: int, leave_out_long: bool = False) -> Plan:
    """Pack the documents that end at `ends` into records of `width` tokens.

    A document that is longer than a record is cut, or with `leave_out_long` is in no record.
    """
    counts = np.zeros(width + 2, np.int64)
    overflow = [np.zeros(1, np.int64)]
    for _, lengths in _lengths(ends):
        counts += np.bincount(np.minimum(lengths, width + 1), minlength=width + 2)
        if not leave_out_long and (long := lengths[lengths > width]).size:
            overflow.append(overflow[-1][-1] + np.cumsum(long))
    patterns = sorted(_patterns(counts[:-1].copy(), width), key=lambda each: sum(each.lengths))
    fills = _fills(patterns, width, int(ends[-1]) // _TOKENS_PER_PADDING)
    fill_start = _offsets([p.records * max(n - 1, 0) for p, n in zip(patterns, fills, strict=True)])
    unpredicted = max(int(overflow[-1][-1] - 1 - fill_start[-1]), 0)
    patterns.append(_Pattern([], -(-unpredicted // (width - 1))))

    slots, unused = [], _offsets(counts).tolist()
    for pattern in patterns:
        for length in pattern.lengths:
            slots.append(unused[length])
            unused[length] += pattern.records
    return Plan(
        by_length=_by_length(ends, counts),
        overflow=np.concatenate(overflow),
        first_record=_offsets([pattern.records for pattern in patterns]),
        first_slot=_offsets([len(pattern.lengths) for pattern in patterns]),
        fill=np.array([*fills, width], np.int64),
        fill_start=fill_start,
        slots=np.array(slots, np.int64),
    )


def pieces(plan: Plan, ends: Ends, records: Numbers) -> Pieces:
    # Patterns are sorted by length, which a run that does not shuffle must not see.
    places = IndexSampler(len(plan), seed=0).indices(0, records)[:, None]
    pattern = np.searchsorted(plan.first_record, places, side="right") - 1
    repeat = places - plan.first_record[pattern]
    parts = [_whole(plan, ends, pattern, repeat)]
    if len(plan.overflow) > 1:
        parts.append(_cut(plan, ends, pattern, repeat))
    return Pieces(*(np.hstack(columns) for columns in zip(*parts, strict=True)))


def _whole(plan: Plan, ends: Ends, pattern: Numbers, repeat: Numbers) -> tuple[Numbers, ...]:
    first, stop = plan.first_slot[pattern], plan.first_slot[pattern + 1]
    slots = first + np.arange((stop - first).max(initial=0))
    used = slots < stop
    documents = plan.by_length[(plan.slots[slots * used] + repeat) * used].astype(np.int64)
    starts = _starts(ends, documents)
    return documents, starts, (ends[documents] - starts) * used


def _cut(plan: Plan, ends: Ends, pattern: Numbers, repeat: Numbers) -> tuple[Numbers, ...]:
    fill, count = plan.fill[pattern], len(plan.overflow) - 1
    start = plan.fill_start[pattern] + repeat * np.maximum(fill - 1, 0)
    # Each of these documents is longer than a record, so a cut touches two at most.
    long = np.searchsorted(plan.overflow, start, side="right") - 1 + np.arange(2)
    used = (long < count) & (start < plan.overflow[-1] - 1)
    long = long * used
    low = np.maximum(start, plan.overflow[long])
    high = np.minimum(start + fill, plan.overflow[long + 1])
    documents = plan.by_length[long - count].astype(np.int64)
    starts = _starts(ends, documents) + low - plan.overflow[long]
    return documents, starts, np.maximum(high - low, 0) * used


def _patterns(counts: Numbers, width: int) -> Iterator[_Pattern]:
    """Patterns that hold all documents. Consumes `counts`, the documents of each length."""
    while (longest := _longest(counts, len(counts) - 1)) is not None:
        counts = counts[: longest + 1]
        lengths, room = [], width
        more = [longest]
        while more:
            lengths += more
            room -= sum(more)
            np.subtract.at(counts, more, 1)
            more = _next_lengths(counts, room)
        needs = Counter(lengths)
        again = min(int(counts[length]) // count for length, count in needs.items())
        np.subtract.at(counts, lengths, again)
        yield _Pattern(lengths, 1 + again)


def _next_lengths(counts: Numbers, room: int) -> list[int]:
    """One or two lengths that fill `room` exactly, or else the longest that fits."""
    longest = _longest(counts, room)
    if longest is None or longest == room:
        return [longest] if longest else []
    # The most even pair comes first: the short documents are needed for small gaps.
    larger = np.arange((room + 1) // 2, longest + 1)
    paired = (counts[larger] > 0) & (counts[room - larger] > (2 * larger == room))
    if paired.any():
        length = int(larger[paired.argmax()])
        return [length, room - length]
    return [longest] * min(int(counts[longest]), max(room // longest - 2, 1))


def _longest(counts: Numbers, limit: int) -> int | None:
    there = counts[: limit + 1][::-1] > 0
    return len(there) - 1 - int(there.argmax()) if there.any() else None


def _fills(patterns: list[_Pattern], width: int, tolerated: int) -> list[int]:
    """For patterns with falling gaps, the overflow tokens that each of their records is offered."""
    gaps = [width - sum(pattern.lengths) for pattern in patterns]
    padding = sum(gap * pattern.records for gap, pattern in zip(gaps, patterns, strict=True))
    fills = []
    for gap, pattern in zip(gaps, patterns, strict=True):
        fills.append(gap if gap > 1 and padding > tolerated else 0)
        padding -= fills[-1] * pattern.records
    return fills


def _by_length(ends: Ends, counts: Numbers) -> np.ndarray:
    """A stable counting sort, which needs little memory beyond its result."""
    order = np.empty(len(ends), np.min_scalar_type(len(ends)))
    unused, longest = _offsets(counts)[:-1], len(counts) - 1
    for first, lengths in _lengths(ends):
        keys = np.minimum(lengths, longest).astype(np.min_scalar_type(longest))
        here = np.bincount(keys, minlength=len(counts))
        places = np.repeat(unused - _offsets(here)[:-1], here) + np.arange(len(keys))
        order[places] = first + np.argsort(keys, kind="stable")
        unused += here
    return order


def _lengths(ends: Ends) -> Iterator[tuple[int, Numbers]]:
    for first in range(0, len(ends), _CHUNK):
        yield first, np.diff(ends[first : first + _CHUNK], prepend=ends[first - 1] if first else 0)


def _starts(ends: Ends, documents: Numbers) -> Numbers:
    return np.where(documents > 0, ends[documents - 1], 0)


def _offsets(counts: list[int] | Numbers) -> Numbers:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
