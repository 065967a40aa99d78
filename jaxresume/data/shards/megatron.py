"""Megatron's datasets: the tokens in PREFIX.bin, and their type and documents in PREFIX.idx.

After its header, an index has three arrays: the length of each sequence (int32), the byte at which
each begins (int64), and the sequence numbers at which documents begin and end (int64). A document
is one sequence, or several if it was split into sentences.
"""

import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.shards import pairs
from jaxresume.data.shards.pairs import Pair
from jaxresume.data.shards.shard import COPY_AGAIN, Corpus, Shard, require_one_format
from jaxresume.errors import Refused
from jaxresume.storage import ranged
from jaxresume.storage.ranged import Extent
from jaxresume.storage.store import File

TOKENS, INDEX = ".bin", ".idx"

_MAGIC, _OLD_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
# The magic, the version, the code of the type, and the lengths of the first and the third array.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


@dataclass(frozen=True)
class _Index:
    file: File
    dtype: np.dtype
    sequences: int
    boundaries: int

    @property
    def lengths(self) -> Extent:
        return Extent(self.file, _HEADER.size, 4 * self.sequences)

    @property
    def document_boundaries(self) -> Extent:
        return Extent(self.file, _HEADER.size + 12 * self.sequences, 8 * self.boundaries)

    @property
    def last_sequence(self) -> list[Extent]:
        """Its length, and the byte at which it begins."""
        return [
            Extent(self.file, _HEADER.size + 4 * self.sequences - 4, 4),
            Extent(self.file, _HEADER.size + 12 * self.sequences - 8, 8),
        ]


def find(name: str, files: Sequence[File]) -> Corpus | None:
    """None if no file is a Megatron index or has one beside it."""
    named = pairs.find(name, files, (TOKENS, INDEX))
    indexed = {pair: pair.index for pair in named if pair.index}
    heads = zip(indexed, ranged.heads([*indexed.values()], _HEADER.size), strict=True)
    found = {pair: head for pair, head in heads if head.startswith((_MAGIC, _OLD_MAGIC))}
    if not found:
        return None
    for pair in named:
        _require_both(pair, has_header=pair in found)
    indexes = [_read_header(indexed[pair], head) for pair, head in found.items()]
    others = (file for file in files if not file.path.endswith((TOKENS, INDEX)))
    require_one_format("part of a Megatron dataset", indexes[0].file, others)
    shards = _shards([pair.tokens for pair in named if pair.tokens], indexes)
    return Corpus(shards, functools.partial(_document_ends, shards, indexes))


def _require_both(pair: Pair, has_header: bool) -> None:
    tokens, index = pair.prefix + TOKENS, pair.prefix + INDEX
    if pair.index is None:
        raise Refused(
            f"{tokens} has no {INDEX} beside it, though other files have a Megatron index. The "
            "files of one corpus must have one format. Put its index back, or leave it out."
        )
    if not has_header:
        raise Refused(f"{index} does not begin like the other Megatron indexes. {COPY_AGAIN}")
    if pair.tokens is None:
        raise Refused(f"{index} is a Megatron index, but its tokens are missing: {tokens}.")


def _read_header(file: File, head: bytes) -> _Index:
    if head.startswith(_OLD_MAGIC):
        raise Refused(
            f"{file.path} is in Megatron's old `lazy` or `cached` format. Write the dataset again "
            "with --dataset-impl mmap, or with a newer Megatron."
        )
    if len(head) < _HEADER.size:
        raise Refused(f"The Megatron index {file.path} was cut short. {COPY_AGAIN}")
    _, version, code, sequences, boundaries = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise Refused(
            f"The Megatron index {file.path} has version {version} and type code {code}. Only "
            "version 1 with the codes 1 to 8 is known. Save the tokens as a flat .npy file."
        )
    size = _HEADER.size + 12 * sequences + 8 * boundaries
    # A multimodal index ends with one more byte for each sequence.
    if file.size not in (size, size + sequences):
        cause = "It was cut short" if file.size < size else "It is damaged"
        raise Refused(
            f"The Megatron index {file.path} has {file.size} bytes, but its header implies {size}. "
            f"{cause}, or another tool wrote it. {COPY_AGAIN}"
        )
    return _Index(file, np.dtype(_TYPES[code]), sequences, boundaries)


def _shards(files: Sequence[File], indexes: Sequence[_Index]) -> list[Shard]:
    """Each file must end where the last sequence of its index does."""
    wanted = [extent for index in indexes if index.sequences for extent in index.last_sequence]
    numbers = (int.from_bytes(part, "little", signed=True) for part in ranged.read(wanted))
    shards = []
    for file, index in zip(files, indexes, strict=True):
        length, start = (next(numbers), next(numbers)) if index.sequences else (0, 0)
        shards.append(Shard(file, 0, (start // index.dtype.itemsize + length,), index.dtype))
        shards[-1].require_size(f"its Megatron index {index.file.path}")
    return shards


def _document_ends(
    shards: Sequence[Shard], indexes: Sequence[_Index]
) -> Iterator[NDArray[np.int64]]:
    parts = pairs.read_in_groups([x for i in indexes for x in (i.lengths, i.document_boundaries)])
    for shard, index in zip(shards, indexes, strict=True):
        lengths, boundaries = np.frombuffer(next(parts), "<i4"), np.frombuffer(next(parts), "<i8")
        starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        rising = (np.diff(boundaries, prepend=0, append=index.sequences) >= 0).all()
        if not rising or (lengths < 0).any() or starts[-1] != shard.tokens:
            raise Refused(
                f"The Megatron index {index.file.path} is damaged: its sequences and documents do "
                f"not add up to the {shard.tokens} tokens of {shard.file.path}. {COPY_AGAIN}"
            )
        # A writer that never calls `end_document` leaves sequences that are in no document.
        # Each of those counts as a document.
        last = int(boundaries[-1]) if len(boundaries) else 0
        yield np.concatenate([starts[boundaries], starts[last + 1 :]])
