"""`Stream`: a Grain dataset of whole batches, whose iterator state is the global cursor."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import get_args

import grain
import jax
import numpy as np

from jaxresume.data import blending, ramp, readings
from jaxresume.data.array_trees import for_transform
from jaxresume.data.cursor import Batching, Cursor, Tail
from jaxresume.data.files import Packing, one_of, open_source
from jaxresume.data.fingerprint import Fingerprint
from jaxresume.data.formats import Format, warn_of_unknown_format
from jaxresume.data.host_rows import own_part
from jaxresume.data.images import classes
from jaxresume.data.mixture import Data, Mixed, Mixture
from jaxresume.data.order import Order
from jaxresume.data.own_sources import guard_for
from jaxresume.data.records import Transform
from jaxresume.data.sampler import IndexSampler
from jaxresume.data.sources import Columns, Source
from jaxresume.data.stacking import Collate
from jaxresume.data.stream_iterator import Batches, Prefetched, Read, RowsBySize
from jaxresume.data.unused import warn_of_repeated_draws, warn_of_unused_options
from jaxresume.errors import Refused, whole_number
from jaxresume.messages import log
from jaxresume.storage import cache


class Stream(grain.IterDataset):  # type: ignore[misc]
    """Batches of `source` in an order that depends on the seed and the epoch alone.

    Args:
        source: A pytree of equally long arrays, any Grain random-access source of pytrees, or
            the path of arrays, text, token files or images (a file, a folder or a glob);
            or a `Mixture` of those.
        batch_size: Examples in a batch, over all hosts.
        batch_ramp: The batch size from each step on, such as `{1: 64, 1001: 128}`. Steps count
            from 1, and `batch_size` is the last size.
        seed: Decides the order, and the generators given to `transform`.
        epochs: The number of passes over the data. None repeats it without end.
        shuffle: False reads the records in order.
        tail: What becomes of an epoch's last short batch: "pad" fills it with masked records,
            "drop" leaves it out, "carry" fills it from the next epoch.
        transform: `(record, generator) -> record`, applied to each record.
        sequence_length: For text and flat token files, the inputs in one record; 128 by default.
            It makes several `.npy` files the shards of one corpus, and not columns.
        packing: For data with documents: "windows" of tokens, "masked_windows" that also tell the
            documents apart, or whole "documents". A chat store always gives whole conversations.
        format: What files without a header hold: "bytes", token ids as "uint16" or "uint32", or
            "images". "auto" knows text and images, and a new `Run` refuses anything else.
        prefetch: Batches read ahead in the background.
        readers: Threads that share the records of a batch, for slow sources and transforms.
        reader_processes: Use processes as readers, for transforms that hold the interpreter lock.
        cache_limit: The most local disk that copies of data in a bucket may take, such as "20GB".
            A number counts bytes. Data that does not fit is read from the bucket, and 0 turns
            copying off. By default, copies may take half of the free disk.
        collate: `(records) -> batch`, which replaces stacking. It can pad each batch to its longest
            record, for example. Every host then reads all records of the batch.

    Each batch has the records' structure, and NumPy arrays with this host's rows. A dict also gets
    the key `example_mask`, which is False for the rows that only pad a short batch. Any other batch
    has no place for a mask, so a short one stays short.

    Raises:
        Refused: An argument is not valid, or the source is missing, empty or of an unknown kind.
        ReadFailed: A file of the source cannot be read.

    Example:
        >>> stream = jr.Stream({"x": np.arange(10)}, batch_size=4, epochs=1)
        >>> [int(batch["example_mask"].sum()) for batch in stream]
        [4, 4, 2]
    """

    def __init__(
        self,
        source: Data | Mixture,
        *,
        batch_size: int,
        batch_ramp: Mapping[int, int] | None = None,
        seed: int = 0,
        epochs: int | None = None,
        shuffle: bool = True,
        tail: Tail = "pad",
        transform: Transform | None = None,
        sequence_length: int | None = None,
        packing: Packing = "windows",
        format: Format = "auto",
        prefetch: int = 2,
        readers: int = 1,
        reader_processes: bool = False,
        cache_limit: int | str | None = None,
        collate: Collate | None = None,
    ) -> None:
        super().__init__()
        if transform is not None:
            source = for_transform(source, whole_number("batch_size", batch_size))
        self._given, self._format = (source, sequence_length, packing), format
        self._names_files = isinstance(source, str | os.PathLike | Mixture)
        self._cache_limit = cache.parse_limit(cache_limit, "cache_limit")
        self._source = self._open()
        self._guard = guard_for(self._source)
        size = len(self._source)
        one_of("tail", tail, get_args(Tail))
        if isinstance(self._source, Mixed):
            if epochs is not None:
                raise Refused("A mixture has no epochs of its own. Limit the run by steps.")
            if tail == "drop":
                log.warning("tail has no effect: a mixture has no last batch to drop.")
            size, tail = blending.ENDLESS, "carry"
        self._sampler = IndexSampler(size, seed, bool(shuffle))
        self._batching = Batching(
            size,
            whole_number("batch_size", batch_size),
            tail,
            None if epochs is None else whole_number("epochs", epochs),
            ramp.checked(batch_ramp, batch_size),
        )
        if collate is not None and not callable(collate):
            raise Refused(f"collate must be a function of a list of records, not {collate!r}.")
        self._transform, self._collate = transform, collate
        self._prefetch = whole_number("prefetch", prefetch, minimum=0)
        self._readers = whole_number("readers", readers)
        self._reader_processes = bool(reader_processes)
        if epochs != 1:
            warn_of_repeated_draws(self._source)
        # The trainer passes opened sources, and has warned under the config's own names.
        if not isinstance(source, Columns | Mixed):
            warn_of_unused_options(
                [self._source],
                prefix="",
                sequence_length=sequence_length,
                packing=None if packing == "windows" else packing,
                format=format,
                readers=self._readers,
                reader_processes=self._reader_processes,
                has_transform=transform is not None,
            )

    def _open(self, format: Format | None = None, recorded: Fingerprint | None = None) -> Source:
        with cache.limited_to(self._cache_limit):
            return open_source(*self._given, format or self._format, recorded=recorded)

    def __iter__(self) -> grain.DatasetIterator:
        hosts, host, rows = 1, 0, {}
        if jax.distributed.is_initialized():
            hosts, host = jax.process_count(), jax.process_index()
        for size in self._batching.batch_sizes:
            if size % hosts:
                raise Refused(
                    f"{self._batching.name_of(size)} must be a multiple of the {hosts} hosts."
                )
            rows[size] = np.arange(size).reshape(hosts, -1)[host]
        warn_of_unknown_format(self._source)
        return StreamParts(self).iterator(
            rows, lambda read: own_part(read.batch, read.rows, rows[read.size]), self._prefetch
        )

    def __str__(self) -> str:
        return f"Stream({self._batching}, {self._sampler})"


class StreamParts:
    """The parts of a `Stream`, for the layers above. Users see the `Stream` alone."""

    def __init__(self, stream: Stream) -> None:
        self.source, self.sampler, self.batching = stream._source, stream._sampler, stream._batching
        self.transform, self.prefetch = stream._transform, stream._prefetch
        self.readers, self.reader_processes = stream._readers, stream._reader_processes
        self.guard, self.collate, self._stream = stream._guard, stream._collate, stream
        self.mixture = self.source if isinstance(self.source, Mixed) else None

    def as_recorded(self, recorded_data: Callable[[], Fingerprint | None]) -> "StreamParts":
        """These parts, with the files opened in the way that matches a run's fingerprint."""
        if self._stream._names_files and readings.may_differ(self.source, found := recorded_data()):
            return self._with_source(self._stream._open(recorded=found))
        return self

    def as_held_out(self, train: object) -> "StreamParts":
        """These parts for an evaluation: with the reading and the class numbers of `train`."""
        source, stream = self.source, self._stream
        if stream._names_files and stream._format == "auto" and readings.began_on_bytes(train):
            source = stream._open(format="bytes")
        return self._with_source(classes.numbered_like(source, train))

    def _with_source(self, source: Source) -> "StreamParts":
        if source is self.source:
            return self
        other = copy.copy(self)
        other.source, other.guard = source, guard_for(source)
        if isinstance(source, Mixed):
            other.mixture = source
        else:
            other.sampler = IndexSampler(len(source), self.sampler.seed, self.sampler.shuffle)
            other.batching = replace(self.batching, size=len(source))
        return other

    def order(self) -> Order | blending.BlendedOrder:
        if self.mixture is None:
            return Order(self.sampler, self.batching)
        sampler = self.sampler
        return blending.BlendedOrder(
            self.mixture.sizes, sampler.seed, sampler.shuffle, self.batching
        )

    def adopt(self, cursor: Cursor) -> Cursor:
        """Check that a saved cursor fits this stream, and adapt it to the ramp and the weights."""
        if self.batching.ramp and cursor.step is None and cursor.examples:
            raise Refused(
                "This iterator state comes from a stream with no batch_ramp, so it does not say "
                'how many batches were read. Add that number to it, under the key "step".'
            )
        cursor = self.batching.after_step(cursor, cursor.step or 0)
        if self.mixture:
            quotas = blending.quotas_of(self.mixture.weights)
            return blending.adopt(cursor, quotas, self.sampler.seed)
        if cursor.blend or cursor.offset >= self.batching.size:
            raise Refused(
                f"The cursor is at offset {cursor.offset}{' of a mixture' * bool(cursor.blend)}, "
                f"but there are only {self.batching.size} records: it belongs to other data."
            )
        return cursor

    def without_end(self) -> "StreamParts":
        endless = copy.copy(self)
        endless.batching = replace(self.batching, epochs=None)
        return endless

    def iterator(
        self, rows: RowsBySize, finish: Callable[[Read], object], prefetch: int
    ) -> grain.DatasetIterator:
        """A Grain iterator over `finish(read)`, for these rows of each global batch."""
        return Prefetched(Batches(self, rows, finish), prefetch)
