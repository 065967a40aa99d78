"""datatrove's own format: bare tokens in NAME.ds, and their documents' ends in NAME.ds.index."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.shards import pairs
from jaxresume.data.shards.shard import COPY_AGAIN, Corpus, Shard, require_one_format
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import ranged
from jaxresume.storage.ranged import Extent
from jaxresume.storage.store import File

_TOKENS, _INDEX, _LOSS = ".ds", ".ds.index", ".ds.loss"
_END = np.dtype("<i8")


def find(name: str, files: Sequence[File]) -> Corpus | None:
    """None if there is no `.ds` file with an index."""
    named = pairs.find(name, files, (_TOKENS, _INDEX))
    found = {pair.tokens: pair.index for pair in named if pair.tokens and pair.index}
    if not found:
        return None
    own = {*found, *found.values()}
    others = (x for x in files if x not in own and not x.path.endswith(_LOSS))
    require_one_format("a datatrove file with its index", next(iter(found)), others)
    if masks := [file.path for file in files if file.path.endswith(_LOSS)]:
        log.warning(f"{masks[0]} is a loss mask, which is not used: every token counts.")
    indexes = list(found.values())
    last_ends = ranged.read([Extent(x, max(0, x.size - 8), min(x.size, 8)) for x in indexes])
    shards = list(map(_shard, found, indexes, last_ends))
    # The index does not say how wide an id is, so a file that lost just half looks like uint16.
    filled = [shard for shard in shards if shard.tokens]
    for first in filled[:1]:
        others = (shard.file for shard in filled if shard.dtype != first.dtype)
        require_one_format(f"a datatrove file of {first.dtype.name} tokens", first.file, others)
    return Corpus(shards, functools.partial(_document_ends, indexes))


def _shard(file: File, index: File, last_end: bytes) -> Shard:
    tokens = int.from_bytes(last_end, "little")
    if index.size % _END.itemsize or file.size not in (2 * tokens, 4 * tokens):
        raise Refused(
            f"{file.path} has {file.size} bytes, but {index.path} says that it holds {tokens} "
            f"tokens of 2 or 4 bytes. One of the two was cut short. {COPY_AGAIN}"
        )
    return Shard(file, 0, (tokens,), np.dtype("<u2" if file.size == 2 * tokens else "<u4"))


def _document_ends(indexes: Sequence[File]) -> Iterator[NDArray[np.int64]]:
    contents = pairs.read_in_groups([Extent.of(index) for index in indexes])
    for index, content in zip(indexes, contents, strict=True):
        ends = np.frombuffer(content, _END)
        if (np.diff(ends, prepend=0) < 0).any():
            raise Refused(f"{index.path} is damaged: its documents are out of order. {COPY_AGAIN}")
        yield ends
