"""The order of a mixture, as a pure function of the cursor. It is a stored format.

A mixture is one endless epoch, cut into blocks. Each source has a quota of the places in a block,
and fills them with the next records of its own order.
"""

import bisect
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

import numpy as np

from jaxresume.data.cursor import Batching, Blend, Cursor, Span
from jaxresume.data.hashing import keys, mix
from jaxresume.data.order import Numbers
from jaxresume.data.sampler import IndexSampler
from jaxresume.errors import Refused

ENDLESS = 2**62
_LARGEST_BLOCK = 2**16
_PLACES_AT_ONCE = 4096


def quotas_of(weights: Mapping[str, float]) -> dict[str, int]:
    """The weights as the smallest whole numbers, rounded only if those would be very large."""
    top = max(weights.values())
    exact = {name: Fraction(x / top).limit_denominator(10**7) for name, x in weights.items()}
    total = sum(exact.values())
    block = min(_LARGEST_BLOCK, math.lcm(*((x / total).denominator for x in exact.values())))
    return {
        name: max(weights[name] > 0, round(exact[name] / total * block)) for name in sorted(exact)
    }


def seed_of(seed: int, name: str) -> int:
    return int(keys(1, "source", seed, name)[0])


def first_numbers(sizes: Mapping[str, int]) -> dict[str, int]:
    """The mixture's number for each source's first record. Sources are in the order of names."""
    names = sorted(sizes)
    return dict(
        zip(names, itertools.accumulate((sizes[n] for n in names), initial=0), strict=False)
    )


def locate(first_numbers: Mapping[str, int], record: int) -> tuple[str, int]:
    name = list(first_numbers)[bisect.bisect(list(first_numbers.values()), record) - 1]
    return name, record - first_numbers[name]


def adopt(cursor: Cursor, quotas: dict[str, int], seed: int) -> Cursor:
    """The cursor under new quotas: each source goes on from its own next record."""
    old = cursor.blend
    if old and old.quotas == quotas:
        return cursor
    if old is None and cursor.position != (0, 0):
        raise Refused("This cursor was not saved by a mixture: it belongs to other data.")
    if cursor.gaps:
        raise Refused(
            "The mixture's weights cannot change while batches that a fork skips are still ahead, "
            "because other records would then be skipped. Train past those batches first."
        )
    drawn = dict(old.drawn) if old else {}
    if old:
        block, place = divmod(cursor.offset - old.since, sum(old.quotas.values()))
        sources = _places(old, seed, block, 1)[0][:place]
        for number, name in enumerate(sorted(old.quotas)):
            drawn[name] += block * old.quotas[name] + int((sources == number).sum())
    return replace(cursor, blend=Blend(cursor.offset, quotas, dict.fromkeys(quotas, 0) | drawn))


def _places(blend: Blend, seed: int, first: int, count: int) -> tuple[Numbers, Numbers]:
    """For each place in `count` blocks: its source, and how many records that source gave before.

    The count starts at `blend.since`. A block is divided into `quota` equal intervals for each
    source, and the source's k-th record gets a random place in the k-th interval. So any range of
    places is close to the proportions. A fixed pattern could give one host a single source.
    """
    quotas = np.array([blend.quotas[name] for name in sorted(blend.quotas)])
    sources = np.repeat(np.arange(len(quotas)), quotas)
    ranks = np.concatenate([np.arange(quota) for quota in quotas])
    blocks = np.arange(first, first + count)[:, None]
    slots = (blocks * len(sources) + np.arange(len(sources))).astype(np.uint64)
    chance = mix(slots + keys(1, "blend", seed, blend.since)) >> np.uint64(32)
    where = ((ranks << 32) + chance.astype(np.int64)) // quotas[sources]
    order = np.argsort(where, axis=1, kind="stable")
    return sources[order].ravel(), (blocks * quotas[sources[order]] + ranks[order]).ravel()


class BlendedOrder:
    def __init__(
        self, sizes: Mapping[str, int], seed: int, shuffle: bool, batching: Batching
    ) -> None:
        self._seed, self._batching, self._first = seed, batching, first_numbers(sizes)
        self._samplers = {n: IndexSampler(sizes[n], seed_of(seed, n), shuffle) for n in sizes}
        self._held: tuple[Blend, int] | None = None
        self._stretch: Numbers = np.empty((2, 0), np.int64)

    def of(self, span: Span) -> tuple[Numbers, Numbers]:
        """For each row of the global batch: its source's own epoch, and its record's number."""
        blend, pieces, wanted = span.start.blend, [], self._batching.batch_size_at(span.start)
        assert blend is not None
        block = sum(blend.quotas.values())
        blocks, at = -(-_PLACES_AT_ONCE // block), span.start.offset - blend.since
        while wanted:
            number, place = divmod(at, blocks * block)
            if self._held != (blend, number):
                self._stretch = self._records_in_blocks(blend, number * blocks, blocks)
                self._held = (blend, number)
            pieces.append(self._stretch[:, place : place + wanted])
            at, wanted = at + pieces[-1].shape[1], wanted - pieces[-1].shape[1]
        epochs, records = np.concatenate(pieces, axis=1)
        return epochs, records

    def _records_in_blocks(self, blend: Blend, first: int, count: int) -> Numbers:
        sources, given = _places(blend, self._seed, first, count)
        found = np.empty((2, len(sources)), np.int64)
        for number, name in enumerate(sorted(blend.quotas)):
            sampler, own = self._samplers[name], np.flatnonzero(sources == number)
            epochs, offsets = np.divmod(given[own] + blend.drawn[name], sampler.size)
            found[0, own] = epochs
            for epoch in np.unique(epochs).tolist():
                records = sampler.indices(epoch, offsets[epochs == epoch])
                found[1, own[epochs == epoch]] = records + self._first[name]
        return found
