"""A corpus of shards as a source of records: windows, rows, or packed documents."""

import functools
import hashlib
import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.changes.watch import Watch
from jaxresume.data.shards.ids import open_ids
from jaxresume.data.shards.shard import Corpus
from jaxresume.data.sources import Arrays, Columns, Rows, Windows
from jaxresume.data.tokens.source import MaskedWindows, PackedDocuments, Packing
from jaxresume.errors import Refused


def open_corpus(
    name: str, corpus: Corpus, length: int, packing: Packing, dtype: np.dtype | None = None
) -> Columns:
    """Records of `length` + 1 tokens, or the rows of 2-D shards. `dtype` is that of the tokens."""
    if packing != "windows" and corpus.document_ends is None:
        raise without_documents(name, packing)
    shards = [shard for shard in corpus.shards if shard.tokens]
    if not shards:
        raise Refused(f"There are no records in {name}: its shards are empty.")
    stored = {shard.dtype.newbyteorder("=") for shard in shards}
    if dtype is None and corpus.keeps_type and len(stored) == 1:
        dtype = stored.pop()
    ids = open_ids(shards, dtype, watch := Watch())
    if ids.ndim > 1:
        return Arrays({"tokens": ids}, name, watch=watch)
    if packing == "windows":
        return Windows(ids, length, name, watch)
    documents = _Documents(name, ids, _document_ends(corpus), watch)
    return (PackedDocuments if packing == "documents" else MaskedWindows)(documents, length)


def without_documents(name: str, packing: Packing) -> Refused:
    lacks = "documents to pack" if packing == "documents" else "document ends to mask at"
    return Refused(
        f"{name} has no {lacks}. Token stores have them, and so do the files of Megatron and "
        "datatrove. Leave out packing, or make a token store: jaxresume prepare."
    )


def _document_ends(corpus: Corpus) -> NDArray[np.int64]:
    """Where each non-empty document ends, in tokens from the start of the corpus."""
    assert corpus.document_ends
    parts, first = [], 0
    for shard, ends in zip(corpus.shards, corpus.document_ends(), strict=True):
        parts.append(first + ends[np.diff(ends, prepend=0) > 0])
        first += shard.tokens
    return np.concatenate(parts)


@dataclass(frozen=True)
class _Documents:
    """Stands in for a token store. It has no tokenizer, no chat and no checksums."""

    name: str
    tokens: Rows
    ends: NDArray[np.int64]
    watch: Watch
    tokenizer: None = None
    chat: None = None

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.ends.data)
        digest.update(json.dumps(Arrays({"tokens": self.tokens}).content).encode())
        return digest.hexdigest()[:32]

    @property
    def mask(self) -> np.ndarray:
        raise AttributeError("Only a chat store has a mask.")

    def verify(self, file: str) -> None:
        """There is nothing to check: the fingerprint is made from the ends themselves."""
