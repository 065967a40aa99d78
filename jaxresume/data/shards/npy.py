"""Several `.npy` files of token ids: flat, or each with rows that are records."""

from collections.abc import Sequence

from jaxresume.data import numpy_files
from jaxresume.data.shards.names import unlike_columns
from jaxresume.data.shards.shard import Corpus, Shard, base_name
from jaxresume.errors import Refused
from jaxresume.storage.store import File

# A set of files that has one of these is a set of columns.
_COLUMN_NAMES = ("tokens.npy", "x.npy", "y.npy")


def find(files: Sequence[File], heads: Sequence[bytes], alone: bool, length: int) -> Corpus | None:
    """The files as a corpus, or None if they are columns. `alone` says that one file was named."""
    headers = numpy_files.read_headers(files, heads)
    if alone:
        [only] = headers
        shard = Shard(files[0], only.start, only.shape, only.dtype)
        is_tokens = shard.tokens and not _problem(shard, shard, only.is_fortran)
        return Corpus([shard], keeps_type=True) if is_tokens else None
    if unlike_columns(files):
        return None
    names = [base_name(file) for file in files]
    are_distinct = len(set(names)) == len(names)
    lengths = {header.shape[:1] for header in headers}
    may_be_columns = are_distinct and len(lengths) == 1
    is_one_flat_file = len(files) == 1 and len(headers[0].shape) == 1
    if may_be_columns and not is_one_flat_file and any(name in _COLUMN_NAMES for name in names):
        return None
    # Files that are named alike, as shard_1 and shard_2, are not meant as columns.
    may_be_columns &= len({_without_digits(name) for name in names}) == len(names)
    # A record has `length` + 1 tokens, so rows of `length` are columns such as inputs and targets.
    if may_be_columns and len(files) > 1 and headers[0].shape[1:] == (length,):
        return None
    shards: list[Shard] = []
    for file, header in zip(files, headers, strict=True):
        if 0 in header.shape:  # NumPy saves an empty list as floats.
            continue
        shard = Shard(file, header.start, header.shape, header.dtype)
        if problem := _problem(shard, shards[0] if shards else shard, header.is_fortran):
            if may_be_columns:
                return None
            raise Refused(f"{file.path} cannot be a shard of tokens: {problem}")
        shard.require_size("its NumPy header")
        shards.append(shard)
    return Corpus(shards, keeps_type=True)


def _problem(shard: Shard, first: Shard, is_fortran: bool) -> str | None:
    if shard.dtype.kind not in "iu":
        return f"it holds {shard.dtype}. Save the ids as integers."
    if len(shard.shape) not in (1, 2):
        return f"it has the shape {shard.shape}. Save a flat array, or a row for each record."
    if shard.shape[1:] != first.shape[1:]:
        return (
            f"it has the shape {shard.shape}, but {first.file.path} has {first.shape}. All must be "
            "flat, or have rows of one length."
        )
    if is_fortran and len(shard.shape) > 1:
        return "it is stored column by column. Save numpy.ascontiguousarray of it."
    return None


def _without_digits(name: str) -> str:
    return "".join(letter for letter in name if not letter.isdigit())
