"""A token store as a source of records: fixed windows, or packed documents."""

import functools
import hashlib
from typing import Literal

import numpy as np

from jaxresume.data.sources import WHOLE_UP_TO, Columns, HostBatch, Windows, evenly_spaced
from jaxresume.data.tokens import packing
from jaxresume.data.tokens.packing import Numbers
from jaxresume.data.tokens.plans import plan_for
from jaxresume.data.tokens.store import Store, find
from jaxresume.data.tokens.store import is_store as is_store
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import whole_number

Packing = Literal["windows", "documents"]

_SAMPLED_BLOCKS = 256
_BLOCK = 1024


class Tokens(Columns):
    """What both ways of making records have in common."""

    packing: Packing

    tokenizer: Tokenizer

    def __init__(self, store: Store, length: int) -> None:
        super().__init__(store.name, {"tokens": store.tokens}, small_file=False, watch=store.watch)
        self.tokenizer = store.tokenizer
        self._store, self._length = store, length

    def require(self, key: str, allowed: range, why: str) -> None:
        count = self.tokenizer.vocab_size if key == "tokens" else self._length + 2
        if 0 in allowed and count - 1 in allowed:
            return
        if key in self.stored:
            why = f"{why}; the tokenizer {self.tokenizer.name} has {count}"
        super().require(key, allowed, why)

    @functools.cached_property
    def content(self) -> dict[str, str]:
        digest = hashlib.sha256(self._store.fingerprint.encode())
        for array in (self._store.tokens, self._store.ends):
            for at in evenly_spaced(max(len(array) - _BLOCK, 0) + 1, _SAMPLED_BLOCKS):
                digest.update(array[at : at + _BLOCK].tobytes())
        return {"store:tokens": digest.hexdigest()[:32], "store:packing": self.packing}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._store, self._length), {"_checks": self._checks}


class TokenWindows(Tokens):
    """All the documents end to end, cut into windows."""

    packing = "windows"

    def __init__(self, store: Store, length: int) -> None:
        super().__init__(store, length)
        self._windows = Windows(store.tokens, length, store.name)

    def __len__(self) -> int:
        return len(self._windows)

    def _gather(self, records: Numbers) -> HostBatch:
        return self._windows.read(records)

    def about(self, record: int) -> dict[str, object]:
        text = self.tokenizer.decode(self[record]["tokens"])
        edges = np.array([record, record + 1]) * self._length
        first, last = np.searchsorted(self._store.ends, edges, side="right").tolist()
        return {"documents": list(range(first, last + 1)), "text": text}


class PackedDocuments(Tokens):
    """Documents side by side, told apart by `segments`, which is 0 on padding."""

    packing = "documents"

    def __init__(self, store: Store, length: int) -> None:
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
        tokens = self._store.tokens[spread(pieces.starts, np.int64) + positions]
        tokens[~real] = self.tokenizer.end_of_text
        return {"tokens": tokens, "segments": segments, "positions": positions}

    def about(self, record: int) -> dict[str, object]:
        row = self[record]
        pieces = packing.pieces(self._plan, self._store.ends, np.array([record]))
        return {
            "documents": pieces.documents[pieces.lengths > 0].tolist(),
            "text": self.tokenizer.decode(row["tokens"][row["segments"] > 0]),
        }


def open_store(name: str, sequence_length: int, packing: Packing = "windows") -> Tokens:
    """Records of `sequence_length` + 1 tokens, from a folder that `jaxresume prepare` wrote."""
    kind = PackedDocuments if packing == "documents" else TokenWindows
    length = whole_number("sequence_length", sequence_length)
    return kind(find(name, verify_up_to=WHOLE_UP_TO), length)
