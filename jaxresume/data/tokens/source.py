"""A token store as a source of records: fixed windows, packed documents, or conversations."""

import functools
import hashlib
from typing import Literal

import numpy as np

from jaxresume.data.joined import Expected, places_in_runs
from jaxresume.data.sources import (
    WHOLE_UP_TO,
    Columns,
    HostBatch,
    Rows,
    Windows,
    evenly_spaced,
    expect_in,
    slices_of,
)
from jaxresume.data.tokens import packing
from jaxresume.data.tokens.documents import Documents
from jaxresume.data.tokens.ends import DocumentEnds
from jaxresume.data.tokens.packing import Numbers, Pieces
from jaxresume.data.tokens.plans import plan_for
from jaxresume.data.tokens.store import Store, find
from jaxresume.data.tokens.store import is_store as is_store
from jaxresume.errors import Refused, whole_number
from jaxresume.storage import cache
from jaxresume.storage.remote import RemoteBytes

Packing = Literal["windows", "masked_windows", "documents"]

LOSS_MASK = "loss_mask"

_SAMPLED_BLOCKS = 256
_BLOCK = 1024


class Tokens(Columns):
    """What all ways of making records have in common."""

    packing: Packing

    def __init__(self, store: Documents, length: int) -> None:
        super().__init__(store.name, {"tokens": store.tokens}, small_file=False, watch=store.watch)
        self.tokenizer = store.tokenizer
        self._store, self._length = store, length
        self._cache_limit = cache.current_limit()

    def require(self, key: str, allowed: range, why: str) -> None:
        if self.tokenizer:
            count = self.tokenizer.vocab_size if key == "tokens" else self._length + 2
            if 0 in allowed and count - 1 in allowed:
                return
            if key in self.stored:
                why = f"{why}; the tokenizer {self.tokenizer.name} has {count}"
        super().require(key, allowed, why)

    def in_buckets(self) -> list[RemoteBytes]:
        """The arrays in buckets, except the ends, which are needed whole or not at all."""
        ends = self._store.ends
        of_ends = ends.stored.remote if isinstance(ends, DocumentEnds) else None
        return [content for content in self.watch.remote if content is not of_ends]

    def _text_of(self, tokens: np.ndarray) -> dict[str, object]:
        return {"text": self.tokenizer.decode(tokens)} if self.tokenizer else {}

    @functools.cached_property
    def content(self) -> dict[str, str]:
        digest = hashlib.sha256(self._store.fingerprint.encode())
        masks = [self._store.mask] if self._store.chat else []
        for array in (self._store.tokens, self._store.ends, *masks):
            starts = evenly_spaced(max(len(array) - _BLOCK, 0) + 1, _SAMPLED_BLOCKS)
            for block in slices_of(array, starts, _BLOCK):
                digest.update(block.tobytes())
        kind = self._store.fingerprint_kind if isinstance(self._store, Store) else "store"
        return {f"{kind}:tokens": digest.hexdigest()[:32], "store:packing": self.packing}

    def __reduce__(self) -> tuple[object, ...]:
        arguments = (type(self), self._store, self._length, self._cache_limit)
        return _open_again, arguments, {"_checks": self._checks}


def _open_again(kind: type[Tokens], store: Documents, length: int, limit: int | None) -> Tokens:
    """Unpickle a source: open the store's arrays again, under the same cache limit."""
    with cache.limited_to(limit):
        _ = store.ends, store.chat and store.mask
        return kind(store, length)


class TokenWindows(Tokens):
    """All the documents end to end, cut into windows."""

    packing: Packing = "windows"

    def __init__(self, store: Documents, length: int) -> None:
        super().__init__(store, length)
        self._windows = Windows(store.tokens, length, store.name)

    def __len__(self) -> int:
        return len(self._windows)

    def _gather(self, records: Numbers) -> HostBatch:
        return self._windows.read(records)

    def expect(self, records: Numbers) -> Expected:
        return self._windows.expect(records)

    def about(self, record: int) -> dict[str, object]:
        edges = np.array([record, record + 1]) * self._length
        first, last = self._store.ends.searchsorted(edges, side="right").tolist()
        return {"documents": list(range(first, last + 1)), **self._text_of(self[record]["tokens"])}


class MaskedWindows(TokenWindows):
    """The same windows, with `segments` that tell their documents apart."""

    packing = "masked_windows"

    def _gather(self, records: Numbers) -> HostBatch:
        width, starts, ends = self._length + 1, records * self._length, self._store.ends
        # For each window, only the documents that end inside it are looked at.
        first = ends.searchsorted(starts, side="right")
        counts = ends.searchsorted(starts + width, side="left") - first
        rows = np.repeat(np.arange(len(records)), counts)
        documents = np.arange(len(rows)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        begins = np.zeros((len(records), width), bool)
        begins[rows, ends[documents] - starts[rows]] = True
        columns = np.arange(width, dtype=np.int32)
        return {
            **super()._gather(records),
            "segments": 1 + np.cumsum(begins, axis=1, dtype=np.int32),
            "positions": columns - np.maximum.accumulate(columns * begins, axis=1),
        }


class PackedDocuments(Tokens):
    """Documents side by side, told apart by `segments`, which is 0 on padding."""

    packing = "documents"

    def __init__(self, store: Documents, length: int) -> None:
        super().__init__(store, length)
        self._plan = plan_for(store, length + 1)

    def __len__(self) -> int:
        return len(self._plan)

    def _gather(self, records: Numbers) -> HostBatch:
        pieces, width = packing.pieces(self._plan, self._store.ends, records), self._length + 1
        padding = width - pieces.lengths.sum(axis=1)
        lengths = np.column_stack([pieces.lengths, padding]).ravel()

        def spread(values: Numbers, dtype: type) -> np.ndarray:
            """From a value for each piece to one for each token, with 0 on padding."""
            padded = np.column_stack([values, np.zeros_like(padding)]).ravel()
            return np.repeat(padded.astype(dtype), lengths).reshape(-1, width)

        segments = spread(np.cumsum(pieces.lengths > 0, axis=1), np.int32)
        real = segments > 0
        first_column = np.cumsum(pieces.lengths, axis=1) - pieces.lengths
        positions = (np.arange(width, dtype=np.int32) - spread(first_column, np.int32)) * real
        tokens = np.full(real.shape, self._padding, self._store.tokens.dtype)
        tokens[real] = _end_to_end(self._store.tokens, pieces)
        batch = {"tokens": tokens, "segments": segments, "positions": positions}
        if self._store.chat:
            batch[LOSS_MASK] = np.zeros_like(real)
            batch[LOSS_MASK][real] = _end_to_end(self._store.mask, pieces)
        return batch

    def expect(self, records: Numbers) -> Expected:
        if not self.in_buckets():
            return []
        pieces, store = packing.pieces(self._plan, self._store.ends, records), self._store
        arrays = (store.tokens, store.mask) if store.chat else (store.tokens,)
        return [each for array in arrays for each in expect_in(array, *_runs(pieces))]

    @functools.cached_property
    def _padding(self) -> int:
        """The token that ends a text. Without a tokenizer, it is the one that ends the first."""
        if self.tokenizer:
            return self.tokenizer.end_of_text
        end = max(1, int(self._store.ends[:1][0]))
        return int(self._store.tokens[end - 1 : end][0])

    def about(self, record: int) -> dict[str, object]:
        row = self[record]
        pieces = packing.pieces(self._plan, self._store.ends, np.array([record]))
        return {
            "documents": pieces.documents[pieces.lengths > 0].tolist(),
            **self._text_of(row["tokens"][row["segments"] > 0]),
        }


class Conversations(PackedDocuments):
    """Whole conversations side by side. `loss_mask` is true for the tokens of the answers."""

    def __init__(self, store: Documents, length: int) -> None:
        assert store.chat, "A plain store has no conversations."
        shortest, longest = store.chat.shortest, store.chat.longest
        to_keep_all = f"A sequence_length of {longest - 1} would keep all"
        if shortest > length + 1:
            raise Refused(
                f"Every conversation in {store.name} is too long for sequence_length {length}, "
                f"and a conversation is never cut. {to_keep_all}, {store.chat.median - 1} half of "
                f"them, and {shortest - 1} the shortest."
            )
        super().__init__(store, length)
        count = len(store.ends)
        if too_long := count - self._plan.whole_documents:
            self.concerns.warnings.append(
                f"{store.name}: left out {too_long:,} of {count:,} conversations "
                f"({too_long / count:.1%}), which are too long for sequence_length {length}. "
                f"{to_keep_all}."
            )

    def about(self, record: int) -> dict[str, object]:
        assert self.tokenizer, "Every chat store has one."
        about, row = super().about(record), self[record]
        counted = row[LOSS_MASK]
        runs = np.flatnonzero(np.diff(counted, prepend=False, append=False)).reshape(-1, 2)
        return {
            "conversations": about["documents"],
            "tokens": int(np.count_nonzero(row["segments"])),
            "counted_tokens": int(counted.sum()),
            "text": about["text"],
            "counted_text": [self.tokenizer.decode(row["tokens"][a:b]) for a, b in runs],
        }


def _runs(pieces: Pieces) -> tuple[Numbers, Numbers]:
    used = pieces.lengths > 0
    return pieces.starts[used], pieces.lengths[used]


def _end_to_end(array: Rows | np.ndarray, pieces: Pieces) -> np.ndarray:
    starts, lengths = _runs(pieces)
    if not isinstance(array, np.ndarray):
        return array.runs(starts, lengths)
    return array[places_in_runs(starts, lengths)]


def with_chat_columns(batch: HostBatch) -> HostBatch:
    """Records of plain tokens, in the form of a chat's, so that the two can share a batch."""
    tokens = batch.get("tokens")
    if LOSS_MASK in batch or tokens is None or tokens.ndim != 2:
        return batch
    columns = {
        "segments": np.ones(tokens.shape, np.int32),
        "positions": np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape),
        **batch,
    }
    return {**columns, LOSS_MASK: columns["segments"] > 0}


def open_store(name: str, sequence_length: int, packing: Packing = "windows") -> Tokens:
    """Records of `sequence_length` + 1 tokens, from a folder that `jaxresume prepare` wrote.

    A chat store has one way to make records, whatever the `packing`.
    """
    length = whole_number("sequence_length", sequence_length)
    store = find(name, verify_up_to=WHOLE_UP_TO)
    if store.chat:
        return Conversations(store, length)
    kinds = {kind.packing: kind for kind in (TokenWindows, MaskedWindows, PackedDocuments)}
    return kinds[packing](store, length)
