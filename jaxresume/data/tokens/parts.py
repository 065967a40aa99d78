"""A token store in parts, which `prepare --shard` makes independently: docs/reference/formats.md.

A part is a series of segments, since an object in a bucket cannot grow. Each segment has its own
tokens.bin, ends.bin and mask.bin, and counts its ends from its own first token.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxresume.data.tokens.manifest import (
    MANIFEST,
    PARTS_FORMAT,
    StoredFile,
    damaged,
    place,
)
from jaxresume.errors import Refused
from jaxresume.storage import documents, files, inputs, ranged
from jaxresume.storage.documents import Document
from jaxresume.storage.store import File

_PART = "part-"
_MOST_NAMED = 20


@dataclass(frozen=True)
class Parts:
    """All the parts of one split of a store, end to end."""

    files: Mapping[str, Sequence[StoredFile]]  # such as each segment's tokens.bin, by that name
    documents: int
    tokens: int
    counted_tokens: int
    skipped: Document  # how many bad records were left out, and the first


def folder_name(part: int) -> str:
    return f"{_PART}{part:05}"


def manifest_name(part: int) -> str:
    """The name of the part's manifest. It is written last, so it marks the part as finished."""
    return f"{folder_name(part)}.json"


def segment_name(part: int, segment: int, file: str) -> str:
    return f"{folder_name(part)}/{segment:05}.{file}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def describe(content: bytes) -> Document:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def sealed(fields: Document) -> Document:
    """A document of this format, with a digest that covers all of it."""
    document = {**fields, "format": PARTS_FORMAT}
    return {**document, "digest": digest(document)}


def is_sealed(document: Document) -> bool:
    return document == sealed({key: x for key, x in document.items() if key != "digest"})


def missing(names: Iterable[str], count: int) -> list[int]:
    """The parts that are not finished, going by the names in their split's folder."""
    present = set(names)
    return [part for part in range(count) if manifest_name(part) not in present]


def listed(numbers: Sequence[int]) -> str:
    """Such as "part 3", or "parts 1,4-7" as `sbatch --array` takes them."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    others = sum(map(len, runs[_MOST_NAMED:]))
    text = ",".join(texts[:_MOST_NAMED]) + (f" and {others:,} more" if others else "")
    return f"part {text}" if len(numbers) == 1 else f"parts {text}"


def read(name: str, folder: str, manifest: Document) -> Parts:
    """Open the parts with one listing and their manifests. No tokens are read."""
    if not is_sealed(manifest):
        raise damaged(name, f"{MANIFEST} is not as it was written")
    count = manifest["parts"]
    prefix = place(inputs.expand(folder), "")
    below = inputs.match(prefix)
    names = [each.removeprefix(prefix) for each in below.names]
    if absent := missing(names, count):
        raise _not_finished(name, absent, count)
    # Other files, such as the lock of a part that has just finished, may be gone by now.
    names = [each for each in names if each.startswith(_PART) or each in manifest["files"]]
    wanted = replace(below, names=[prefix + each for each in names])
    present = dict(zip(names, wanted.files, strict=True))
    found = {
        file: [StoredFile.checked(name, file, present.get(file), written)]
        for file, written in manifest["files"].items()
    }
    parts, segments = _manifests(name, present, manifest), []
    for number, part in enumerate(parts):
        segments += part["segments"]
        for at, segment in enumerate(part["segments"]):
            for file, written in segment["files"].items():
                own = segment_name(number, at, file)
                stored = StoredFile.checked(name, own, present.get(own), written)
                found.setdefault(file, []).append(stored)
    totals = {x: sum(y[x] for y in segments) for x in ("documents", "tokens", "counted_tokens")}
    skipped = [part["skipped"] for part in parts if part["skipped"]["count"]]
    first = skipped[0]["first"] if skipped else None
    return Parts(
        found, **totals, skipped={"count": sum(x["count"] for x in skipped), "first": first}
    )


def _manifests(name: str, present: Mapping[str, File], manifest: Document) -> list[Document]:
    count = manifest["parts"]
    own = [present[manifest_name(number)] for number in range(count)]
    parts = [
        documents.parse(content, files.Path(file.path), PARTS_FORMAT)
        for file, content in zip(own, ranged.read_whole(own), strict=True)
    ]
    for number, part in enumerate(parts):
        if not is_sealed(part) or part["part"] != number:
            raise damaged(name, f"{manifest_name(number)} is not as part {number} wrote it")
    if others := [at for at, part in enumerate(parts) if part["store"] != manifest["digest"]]:
        raise Refused(
            f"The token store {name} has {listed(others)} from another store, which was made with "
            f"other inputs, flags, tokenizer or number of parts. Delete {manifest_name(others[0])}"
            f"{' and the others' if len(others) > 1 else ''}, and run this store's prepare command "
            f"with --shard {others[0] if len(others) == 1 else 'I'}/{count}."
        )
    return parts


def _not_finished(name: str, absent: Sequence[int], count: int) -> Refused:
    lacks = f": it lacks {listed(absent)} of {count}" if count > 1 else ""
    flag = f" with --shard {absent[0]}/{count}" if count > 1 else ""
    return Refused(
        f"The token store {name} is not finished{lacks}. If `jaxresume prepare` is still running, "
        f"wait for it; if not, run the same prepare command again{flag}"
        f"{' (and likewise for the others)' if len(absent) > 1 else ''}, and it will continue."
    )
