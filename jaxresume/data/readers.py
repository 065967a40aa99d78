"""Divide a batch's records among threads or processes. The batch is the same for any division."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from jaxresume.data import pytrees, records, stacking
from jaxresume.data.images.folder import EncodedImage
from jaxresume.data.mixture import Mixed, structure_of
from jaxresume.data.order import Numbers
from jaxresume.data.pytrees import Tree
from jaxresume.data.records import Identity, Transform
from jaxresume.data.sources import Columns, Source
from jaxresume.data.stacking import Collate
from jaxresume.data.worker import Worker


@dataclass(frozen=True)
class _Share:
    numbers: list[int]
    epochs: list[int]
    identities: list[Identity]
    loaded: list[object] | None


def _work_on(source: Source, transform: Transform | None, share: _Share) -> list[object]:
    loaded = share.loaded or records.load_records(source, share.numbers)
    loaded = [one.decode() if isinstance(one, EncodedImage) else one for one in loaded]
    if transform is None:
        return loaded
    each = zip(loaded, share.epochs, share.identities, strict=True)
    return [records.transform_record(transform, *one) for one in each]


class Readers:
    def __init__(
        self,
        source: Source,
        transform: Transform | None,
        seed: int,
        count: int,
        processes: bool,
        collate: Collate | None = None,
    ) -> None:
        self._source, self._seed, self._collate = source, seed, collate
        # Columns are quick to read here, and a process would need its own copy of them.
        self._by_column = records.is_stored_by_column(source)
        self._gathered: Columns | Mixed | None = None  # the source, if a batch is just one gather
        if records.is_stored_by_column(source) and transform is None and collate is None:
            self._gathered, self._structure = source, structure_of(source)
        self.collates = collate is not None
        self.stacks = self._gathered is None and collate is None
        # Images are read here too, where they are fetched ahead, and the readers decode them.
        self._reads_here = records.is_read_here(source)
        work = functools.partial(_work_on, () if self._reads_here else source, transform)
        in_processes = processes and not (self._by_column and transform is None)
        self._workers = [Worker(work) for _ in range(count)] if in_processes else []
        self._readers: Sequence[Callable[[_Share], list[object]]] = (
            self._workers if in_processes else (work,) * count
        )
        self._are_copies = self._by_column or in_processes or transform is not None
        self._pool = ThreadPoolExecutor(count, "jaxresume-reader")

    def read(self, epochs: Numbers, numbers: Numbers) -> Tree:
        if self._gathered is not None:
            return pytrees.rebuilt(self._structure, records.read_columns(self._gathered, numbers))
        wanted = numbers.tolist()
        loaded = records.load_records(self._source, wanted) if self._by_column else None
        identities = [records.identify(self._source, self._seed, number) for number in wanted]
        size = -(-len(wanted) // len(self._readers))
        parts = [slice(at, at + size) for at in range(0, len(wanted), size)]
        shares = [
            _Share(wanted[part], epochs[part].tolist(), identities[part], loaded and loaded[part])
            for part in parts
        ]
        each: Callable[..., Iterator[list[object]]] = self._pool.map if len(shares) > 1 else map
        done = each(self._read_share, self._readers, shares)
        ready = list(itertools.chain.from_iterable(done))
        if self._collate is None:
            return stacking.stack(ready, wanted)
        # collate gets copies, because padding in place would change what later epochs read.
        return stacking.collated(
            self._collate, ready if self._are_copies else copy.deepcopy(ready), wanted
        )

    def _read_share(self, reader: Callable[[_Share], list[object]], share: _Share) -> list[object]:
        if self._reads_here and share.loaded is None:
            share = replace(share, loaded=records.load_undecoded(self._source, share.numbers))
        return reader(share)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
