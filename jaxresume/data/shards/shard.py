"""What the formats of token files have in common."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxresume.errors import Refused
from jaxresume.storage.ranged import Extent
from jaxresume.storage.store import File

COPY_AGAIN = "Copy or write it again."
USE_A_GLOB = "To read several files as one set, name their folder, or a glob such as train_*.bin."

# What tools and people keep beside their data. Megatron keeps its sample orders there.
_BESIDE_THE_DATA = re.compile(
    r"(readme|licen[sc]e|notice|sha\d+sums|md5sums|_success)(\.\w+)?|thumbs\.db|desktop\.ini"
    r"|.*\.(md|json|ya?ml|toml|csv|log|py|sh|md5|sha\d+|lock|metadata)"
    r"|.*_indexmap_.*\.npy|.*dataset-.*(_index\.npy|description\.txt)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Shard:
    """Where one file keeps its token ids."""

    file: File
    start: int  # in bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def tokens(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> Extent:
        return Extent(self.file, self.start, self.tokens * self.dtype.itemsize)

    def require_size(self, described_by: str) -> None:
        """Refuse a file that does not end where its tokens do."""
        size, wanted = self.file.size, self.start + self.extent.size
        if size != wanted:
            cause = "It was cut short" if size < wanted else "It has more than those tokens"
            raise Refused(
                f"{self.file.path} has {size} bytes, but {described_by} says that it holds "
                f"{self.tokens} {self.dtype.name} tokens and has {wanted} bytes. {cause}. "
                f"{COPY_AGAIN}"
            )


@dataclass(frozen=True)
class Corpus:
    """Shards of one format, in the order of their paths.

    Attributes:
        document_ends: Reads, for each shard, the token numbers at which its documents end.
            None if the format does not know its documents.
        keeps_type: Batches have the shards' own integer type, if they all have the same.
    """

    shards: Sequence[Shard]
    document_ends: Callable[[], Iterator[NDArray[np.int64]]] | None = None
    keeps_type: bool = False


def base_name(file: File) -> str:
    return file.path.rpartition("/")[2]


def suffix(file: File) -> str:
    return os.path.splitext(file.path)[1].lower()


def is_beside_the_data(file: File) -> bool:
    """Whether its name says that it is a note, a script, a checksum or a tool's cache."""
    return bool(_BESIDE_THE_DATA.fullmatch(base_name(file)))


def require_one_format(kind: str, example: File, others: Iterable[File]) -> None:
    """Refuse `others`, which were named together with `example` and are not of its `kind`."""
    for file in others:
        if not is_beside_the_data(file):
            is_empty = " It is empty." if file.size == 0 else ""
            raise Refused(
                f"{example.path} is {kind}, but {file.path} is not.{is_empty} The files of one "
                "corpus must have one format. Name them with a narrower glob, or make each format "
                "a source of a mixture."
            )
