"""The shards of llm.c and modded-nanogpt: a header of 256 int32, and then the tokens."""

import struct
from collections.abc import Sequence

import numpy as np

from jaxresume.data.shards.shard import COPY_AGAIN, Corpus, Shard, require_one_format
from jaxresume.errors import Refused
from jaxresume.storage.store import File

_HEADER_BYTES = 1024
_FIELDS = struct.Struct("<4sii")  # the magic number, the version, and the number of tokens
# By magic number, the version and the type: for GPT-2's tokenizer, and for Llama 3's.
_KINDS: dict[bytes, tuple[int, np.dtype]] = {
    struct.pack("<i", 20240520): (1, np.dtype("<u2")),
    struct.pack("<i", 20240801): (7, np.dtype("<u4")),
}


def is_shard(head: bytes) -> bool:
    return head[:4] in _KINDS


def find(files: Sequence[File], heads: Sequence[bytes]) -> Corpus | None:
    """The corpus of these files, or None if no file has an llm.c header."""
    both = list(zip(files, heads, strict=True))
    shards = [_shard(file, head) for file, head in both if is_shard(head)]
    if not shards:
        return None
    first = shards[0]
    require_one_format("an llm.c shard", first.file, (f for f, head in both if not is_shard(head)))
    others = (shard.file for shard in shards if shard.dtype != first.dtype)
    require_one_format(f"an llm.c shard of {first.dtype.name} tokens", first.file, others)
    return Corpus(shards)


def _shard(file: File, head: bytes) -> Shard:
    if file.size < _HEADER_BYTES:
        raise Refused(f"The llm.c shard {file.path} was cut short inside its header. {COPY_AGAIN}")
    magic, version, tokens = _FIELDS.unpack_from(head)
    known_version, dtype = _KINDS[magic]
    if version != known_version:
        raise Refused(
            f"The llm.c shard {file.path} has version {version}, and only version {known_version} "
            "is known for its magic number. Save its tokens as a flat .npy file."
        )
    shard = Shard(file, _HEADER_BYTES, (tokens,), dtype)
    shard.require_size("its llm.c header")
    return shard
