"""Find out which format of token files a name stands for."""

import re
from collections.abc import Sequence

from jaxresume.data.shards import datatrove, megatron, pairs
from jaxresume.data.shards.shard import USE_A_GLOB, Corpus
from jaxresume.errors import Refused
from jaxresume.storage import inputs
from jaxresume.storage.store import File

_SEVERAL_NAMES = re.compile(r",|\{.*\.\..*\}")  # a list, or a shell's range


def match(name: str) -> tuple[str, inputs.Matches]:
    """Return the pattern to use for `name`, and its files. A Megatron prefix gets `.idx` added."""
    indexes = name + megatron.INDEX
    try:
        found = inputs.match(name)
    except Refused as error:
        if not name.endswith("/") and pairs.matches(indexes):
            return indexes, inputs.match(indexes)
        if _SEVERAL_NAMES.search(name):
            raise Refused(f"{error} {USE_A_GLOB}") from None
        raise
    # Megatron keeps its sample orders in a folder that has the name of the prefix.
    only_cache = found.is_folder and all("Dataset_indices/" in path for path in found.names)
    if only_cache and pairs.matches(indexes):
        return indexes, inputs.match(indexes)
    return name, found


def with_index(name: str, files: Sequence[File]) -> Corpus | None:
    """The corpus of a format that has an index beside each file of tokens, if there is one."""
    return megatron.find(name, files) or datatrove.find(name, files)


def require_format(corpus: Corpus, format: str) -> None:
    """Refuse a `format` that contradicts the headers. Signed and unsigned types count as equal."""
    for shard in corpus.shards:
        is_same = shard.dtype.kind in "iu" and format == f"uint{8 * shard.dtype.itemsize}"
        if format != "auto" and shard.tokens and not is_same:
            raise Refused(
                f"data.format is {format}, but the header or index says that {shard.file.path} "
                f"holds {shard.dtype.name} tokens. Such files need no format: leave it out, or in "
                "a mixture give this source `format: auto`."
            )
