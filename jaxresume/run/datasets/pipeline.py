"""A pipeline of the user's own as a run's data. Its position is one state for each host."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.sharding import NamedSharding

from jaxresume import hosts
from jaxresume.checkpoint.facts import NO_MORE_BATCHES, PIPELINE
from jaxresume.data import pytrees
from jaxresume.data.cursor import Cursor, Span
from jaxresume.data.digest import as_text
from jaxresume.data.fingerprint import Watched
from jaxresume.data.pipelines import kinds, states
from jaxresume.data.pipelines.iterator import FROM_THE_START
from jaxresume.data.pipelines.reader import NoBatch, Reader
from jaxresume.data.pipelines.states import Encoded
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run import placing
from jaxresume.run.datasets import first_batch
from jaxresume.run.datasets.protocol import (
    NEXT_BATCH_SECONDS,
    POLL_SECONDS,
    Ahead,
    Description,
    Loader,
    PassedOver,
    Place,
    RecordedData,
    Share,
)
from jaxresume.run.datasets.reports import Exchange, Report
from jaxresume.run.loader import Batch, DeviceBatch
from jaxresume.storage.documents import Document

_FITS_NO_OUTLINE = 2**31  # An outline's key has 31 bits.
_EMPTY = (
    "The pipeline gives no batch at all, at least on one host. Is there less data than one batch, "
    "does a filter drop all of it, or was its iterator used up before?"
)


@dataclass(frozen=True)
class PipelineDataset:
    pipeline: object
    batch_size: int | None = None  # over all hosts, where a config says what to expect
    most_batches: int | None = None  # for a short trial
    source = None

    def __post_init__(self) -> None:
        kinds.require_iterable(self.pipeline)

    def describe(self, watched: Watched, recorded_data: RecordedData) -> Description:
        if flaw := kinds.known_flaw(self.pipeline):
            log.warning(f"This pipeline is known not to resume exactly. {flaw}")
        data = {PIPELINE: {"hosts": hosts.count_in_launch()}}
        return Description({}, data, computes_records=True)

    def adopt(self, cursor: Cursor, step: int) -> Cursor:
        return cursor

    def steps_left(self, cursor: Cursor) -> None:
        return None

    def for_training(self, sharding: NamedSharding, place: Place, share: Share) -> "PipelineLoader":
        return PipelineLoader(self, sharding, place, share)

    def pass_over(
        self, loader: Loader, place: Place, share: Share, batches: int, watched: Watched
    ) -> PassedOver:
        assert isinstance(loader, PipelineLoader)
        return PassedOver(loader, place.cursor, loader.pass_over(batches, watched))

    def one_pass(self, sharding: NamedSharding) -> "PipelineLoader":
        return PipelineLoader(self, sharding, Place(), int)


@dataclass(frozen=True)
class _Read:
    """One batch of this host, with its pipeline's state after it."""

    placed: placing.Placed
    share: int | jax.Array
    padding: int
    state: Encoded


class PipelineLoader:
    """A pipeline's batches on the devices. The data ends with the shortest host's pipeline."""

    may_end = True

    def __init__(
        self, dataset: PipelineDataset, sharding: NamedSharding, place: Place, share: Share
    ) -> None:
        self.sharding, self._dataset, self._share = sharding, dataset, share
        self._cursor, self._taken = place.cursor, place.step
        self._state = place.stored[PIPELINE][jax.process_index()] if place.step else FROM_THE_START
        self._reader: Reader[_Read | Refused] | None = None
        self._read_back = not place.next_batch_is_known
        self._first_reads: list[tuple[Encoded, int]] | None = []  # None once they are compared
        self._exchange = Exchange()
        self._begun: Callable[[], list[Report]] | None = None  # the next batch's exchange
        self._ahead, self._padding = Ahead.NOT_YET, 0

    def look_ahead(self) -> Ahead:
        if self._ahead is Ahead.NOT_YET:
            begun, self._begun = self._begun or self._report(0), None
            reports = begun()
            self._ahead, self._padding = self._judge(reports), sum(x.padding for x in reports)
            if self._ahead is Ahead.BATCH and hosts.count() > 1:
                self._begun = self._report(1)  # It travels while the step runs.
        return self._ahead

    def __next__(self) -> DeviceBatch:
        if (read := self._wait()) is None:
            raise StopIteration
        assert self._reader
        self._reader.drop()
        self._warn_if_the_state_stands_still(read)
        placed, start = read.placed, self._cursor
        examples = start.examples + placed.examples - self._padding
        self._cursor, self._state = Cursor(offset=examples, examples=examples), read.state
        self._ahead, self._taken = Ahead.NOT_YET, self._taken + 1
        span = Span(start, self._cursor)
        return DeviceBatch(placed.batch, span, placed.digest, read.share, records="")

    def pass_over(self, batches: int, watched: Watched) -> int:
        """Skip batches, without counting steps or examples. Return how many were skipped."""
        before = self._cursor, self._taken
        for count in range(batches):
            with watched():
                if next(self, None) is None:
                    return count
            self._cursor, self._taken = before
        return batches

    def _warn_if_the_state_stands_still(self, read: _Read) -> None:
        if self._first_reads is None:
            return
        self._first_reads.append((read.state, read.placed.digest))
        if len(self._first_reads) < 3:
            return
        (after, digests), self._first_reads = zip(*self._first_reads, strict=True), None
        if after[0] == after[1] and digests[1] != digests[2]:
            log.warning(
                "The pipeline's state stays the same while its batches change, so it will not "
                "resume exactly. Its get_state() or state_dict() must give its present position."
            )

    def reports_other_state(self) -> bool:
        """Whether any host's pipeline ignored its saved state. Call `first_digest` before."""
        assert self._reader
        return any(hosts.gather("who has taken its state", self._reader.reports_other_state))

    def first_digest(self) -> str:
        if read := self._wait():
            expected = None if self._taken else self._dataset.batch_size
            first_batch.check(self._dataset.pipeline, read.placed, self.sharding, expected)
        return self._digest()

    def first_batch(self) -> Batch:
        read = self._own_batch()
        assert read
        return read.placed.batch

    def coming_digest(self) -> str | None:
        for _ in range(round(NEXT_BATCH_SECONDS / POLL_SECONDS)):
            if self.look_ahead() is not Ahead.NOT_YET:
                break
        return self._digest() if self._ahead in (Ahead.BATCH, Ahead.END) else None

    def identity(self, earlier: str) -> str:
        """A digest of the first batch, which is all that is known before the pipeline is read."""
        self._wait()
        return hashlib.sha256((earlier + self._digest()).encode()).hexdigest()[:16]

    def position(self, cursor: Cursor) -> Document:
        everyone = hosts.gather("the pipeline's states", states.as_json(self._state))
        return {**cursor.to_state(), PIPELINE: everyone}

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _peek(self, index: int, timeout: float | None) -> _Read | NoBatch | BaseException:
        # Started only now, so that a run with nothing left to do starts no workers.
        if self._reader is None:
            self._reader = Reader(
                self._dataset.pipeline, self._state, self._prepare, self._read_back
            )
        if self._taken + index == self._dataset.most_batches:
            return NoBatch.END
        return self._reader.peek(index, timeout)

    def _prepare(self, batch: object, state: Encoded) -> _Read | Refused:
        """Put a batch on the devices. This runs on the reader's thread."""
        # An error is returned and not raised: a short last batch may just end the data.
        try:
            batch = kinds.with_stacked_columns(batch, self._dataset.pipeline)
            placed = placing.place_own_rows(batch, self.sharding)
        except Refused as error:
            return error
        if not any(leaf.ndim for leaf in jax.tree.leaves(placed.batch)):
            return Refused(
                "The pipeline gives single numbers, not batches. Did you forget .batch(n)?"
            )
        padding = 0
        if (mask := pytrees.mask_of(batch)) is not None:
            answered_for = placing.held_rows(placed.examples, self.sharding).answered_for
            padding = int((pytrees.as_array(mask, pytrees.MASK)[answered_for] == 0).sum())
        return _Read(placed, self._share(placed.digest), padding, state)

    def _report(self, index: int) -> Callable[[], list[Report]]:
        found = self._peek(index, POLL_SECONDS)
        if isinstance(found, _Read):
            key = found.placed.outline_key if hosts.count() > 1 else 0
            report = Report(Ahead.BATCH, key, found.padding)
        elif isinstance(found, placing.UnevenRows):
            report = Report(Ahead.BATCH, _FITS_NO_OUTLINE)
        elif isinstance(found, NoBatch):
            report = Report(Ahead.END if found is NoBatch.END else Ahead.NOT_YET)
        else:
            report = Report(Ahead.FAILURE)
        return self._exchange.begin(report)

    def _judge(self, reports: list[Report]) -> Ahead:
        ahead, keys = Ahead(max(x.ahead for x in reports)), {x.outline_key for x in reports}
        if ahead is Ahead.END and any(x.ahead == Ahead.BATCH for x in reports):
            host = [x.ahead for x in reports].index(Ahead.END)
            log.warning(
                f"The pipeline of host {host} has ended, so the others' batches are left out."
            )
        if ahead is not Ahead.BATCH or (len(keys) == 1 and _FITS_NO_OUTLINE not in keys):
            return ahead
        is_last = hosts.gather("whose last batch this is", self._peek(1, None) is NoBatch.END)
        if not any(is_last) or self._state is FROM_THE_START:
            return Ahead.FAILURE
        log.warning(
            f"The last batch of host {is_last.index(True)} does not fit the other hosts' batches "
            "or its own devices, so the data ends before it. To use it, pad it in the pipeline."
        )
        return Ahead.END

    def _wait(self) -> _Read | None:
        """The next batch, or None at the end. A failure on any host is raised on all."""
        while (ahead := self.look_ahead()) is Ahead.NOT_YET:
            pass
        if ahead is Ahead.END:
            if self._state is FROM_THE_START:
                raise Refused(_EMPTY)
            return None
        if ahead is Ahead.FAILURE:
            hosts.together("raise the pipeline's failure", self._own_batch)
            read = self._own_batch()
            assert read
            placing.require_same_outline(read.placed.outline, self._taken + 1)
        return self._own_batch()

    def _own_batch(self) -> _Read | None:
        found = self._peek(0, 0)
        if isinstance(found, BaseException):
            raise found
        return found if isinstance(found, _Read) else None

    def _digest(self) -> str:
        if self._ahead is Ahead.END:
            return NO_MORE_BATCHES
        read = self._own_batch()
        assert read
        return as_text(sum(hosts.gather("the next batch", read.placed.digest)))
