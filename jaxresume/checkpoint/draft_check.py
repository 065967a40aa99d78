"""Open a draft as a restore would, before it is committed.

Nothing here needs an accelerator or another host, so it can run on the saving thread.
"""

import itertools
import json
import math
import random
from collections.abc import Iterator
from typing import Literal

from jaxresume.checkpoint import digest, orbax_io
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import contents, index, read
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.errors import SaveFailed
from jaxresume.storage.files import Path

ReadBack = Literal["nothing", "sample", "all"]

# The most that is read back as a sample. It is all in memory at once.
_SAMPLE_BYTES = 64 * 2**20
_SAMPLE_LEAVES = 256
# A state may be nearly all larger leaves. Then the smallest is read too, if it is below this.
_LARGEST_LEAF_BYTES = 2**30


def check(
    path: Path, described: Manifest, cursor: dict[str, object], *, read_back: ReadBack
) -> None:
    """Raise `SaveFailed` unless the draft at `path` holds the cursor and every chunk of each leaf.

    The values of the leaves that are read back must also match their digests.
    """
    try:
        if f"{orbax_io.STATE}/{orbax_io.INDEX}" not in described.files:
            raise Damaged(f"{orbax_io.STATE}/{orbax_io.INDEX}, the index of all arrays, is missing")
        found = contents.read(path, described)
        if found.unreadable:
            raise Damaged(min(found.unreadable.values()))
        _require_chunks(found, described)
        if read.iterator_state(path) != json.loads(json.dumps(cursor)):
            raise Damaged(f"{orbax_io.DATA_FILE} does not hold the cursor")
        if read_back == "sample":
            _require_values(found, described)
        elif read_back == "all":
            found.check_values(found.stored)
    except Exception as error:
        what = error if isinstance(error, Damaged) else orbax_io.cause(error)
        raise SaveFailed(
            f"Could not save {subject(described.step)}: what was written to {path} cannot be read "
            f"back: {what}. It was not committed, and earlier checkpoints are untouched. Check "
            "the storage, and run the same command again."
        ) from error


def subject(step: int) -> str:
    """What is being saved, for messages. Steps count from 1, and a frozen copy has the number 0."""
    return f"step {step}" if step else "the frozen leaves"


def _require_chunks(found: Contents, described: Manifest) -> None:
    """Check from the index and the file sizes that every chunk is there. No chunk is read."""
    listed = index.read(found.path / orbax_io.STATE)
    for name in found.stored:
        for key in _chunk_keys(found, name):
            if key not in listed:
                raise Damaged(f"{name} lacks its chunk {key}")
            if (location := listed[key]) is None:
                continue
            file = f"{orbax_io.STATE}/{location.file}"
            if file not in described.files:
                raise Damaged(f"{file}, which holds values of {name}, is missing")
            if (size := described.files[file]["size"]) < location.end:
                raise Damaged(f"{file} has {size} bytes, and {name} needs {location.end}")


def _chunk_keys(found: Contents, name: str) -> Iterator[str]:
    """As Zarr 3 names them, such as `params.w/c/0/1`."""
    array = found.stored[name].opening.result()
    stored_name = ".".join(map(str, found.layout.arrays[name].keys))
    chunk = array.chunk_layout.write_chunk.shape or ()
    counts = [math.ceil(size / step) for size, step in zip(array.shape, chunk, strict=True)]
    for position in itertools.product(*map(range, counts)):
        yield "/".join([stored_name, "c", *map(str, position)]).removeprefix("/")


def _require_values(found: Contents, described: Manifest) -> None:
    reads = {name: found.stored[name].begin_read(()) for name in _sample(found, described)}
    for name, wait in reads.items():
        try:
            values = wait()
        except Damaged as damage:
            raise Damaged(f"{name} {damage}") from damage
        if digest.of_whole(str(described.leaves[name]), values).text != described.digests[name]:
            raise Damaged(f"{name} does not match its digest")
    sizes = {name: found.layout.arrays[name].nbytes for name in found.stored}
    large = [name for name, size in sizes.items() if _SAMPLE_BYTES < size <= _LARGEST_LEAF_BYTES]
    if large and sum(sizes[name] for name in reads) < _SAMPLE_BYTES // 4:
        found.check_values([min(large, key=sizes.__getitem__)])


def _sample(found: Contents, described: Manifest) -> list[str]:
    """One leaf of each type and sharding comes first, and then others at random.

    A digest covers a whole leaf, so a leaf that is larger than the limit is not chosen here.
    """
    sizes = {name: found.layout.arrays[name].nbytes for name in found.stored}
    names = [name for name, size in sizes.items() if size <= _SAMPLE_BYTES]
    random.Random(described.step).shuffle(names)
    leaves = described.leaves
    one_of_each = {(leaves[n].dtype, leaves[n].kind, str(leaves[n].spec)): n for n in names}
    chosen: list[str] = []
    room = _SAMPLE_BYTES
    for name in dict.fromkeys([*one_of_each.values(), *names]):
        if sizes[name] <= room and len(chosen) < _SAMPLE_LEAVES:
            chosen.append(name)
            room -= sizes[name]
    return chosen
