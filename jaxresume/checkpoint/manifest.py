"""`manifest.json`: what a checkpoint should hold, so that damage to any part of it shows."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Literal

from jaxresume.checkpoint.facts import RunFacts, Spec
from jaxresume.checkpoint.retention import Stock
from jaxresume.errors import Error
from jaxresume.storage import documents, files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

NAME = "manifest.json"

# How a leaf was held in memory, so that it comes back the same: Orbax forgets weak types.
Kind = Literal["array", "weak", "numpy", "numpy scalar", "python"]


class Damaged(Error):
    """A checkpoint is not what was written. The message says what is wrong with it."""


@dataclass(frozen=True)
class Leaf:
    shape: list[int]
    dtype: str
    kind: Kind
    key_impl: str | None = None  # for typed PRNG keys
    spec: Spec | None = None  # the PartitionSpec, for arrays on a mesh

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


@dataclass(frozen=True)
class Manifest:
    step: int
    leaves: dict[str, Leaf]
    digests: dict[str, str]
    not_finite: list[str]
    files: dict[str, Document]
    run: RunFacts

    @property
    def stock(self) -> Stock:
        return Stock(frozenset(self.not_finite), "milestone" in self.run.reasons)


def write(path: Path, manifest: Manifest) -> None:
    body = asdict(manifest)
    documents.write(path / NAME, {**body, "digest": _digest(json.loads(json.dumps(body)))})


def read(path: Path) -> Manifest:
    try:
        body = documents.read(path / NAME)
    except documents.OddFormat as odd:
        # The digest of any later format must cover its number, so that it cannot hold here.
        if not _take_digest(odd.document):
            raise documents.too_new(path / NAME, odd.version) from None
        raise Damaged(f"the format version in {NAME} has turned to {odd.version}") from None
    except documents.Malformed:
        raise Damaged(f"{NAME} is not readable JSON") from None
    if body is None:
        raise Damaged(f"{NAME} is missing")
    if not _take_digest(body):
        raise Damaged(f"{NAME} does not match its own digest")
    body["leaves"] = {name: Leaf(**leaf) for name, leaf in body["leaves"].items()}
    return Manifest(**{**body, "run": RunFacts.from_json(body["run"])})


def list_files(path: Path) -> dict[str, Document]:
    """Each file's size and, unless it holds arrays, which the leaves' digests cover, its hash."""
    listed: dict[str, Document] = {}
    for name, size in files.sizes(path).items():
        listed[name] = {"size": size}
        if "/d/" not in name:
            listed[name]["sha256"] = _hash_of(path / name)
    return listed


def check_files(path: Path, manifest: Manifest) -> None:
    found = files.sizes(path)
    for name, written in manifest.files.items():
        if name not in found:
            raise Damaged(f"{name} is missing")
        if found[name] != written["size"]:
            raise Damaged(f"{name} has {found[name]} bytes instead of {written['size']}")
        if "sha256" in written and _hash_of(path / name) != written["sha256"]:
            raise Damaged(f"{name} does not match its digest")


def _hash_of(path: Path) -> str:
    return hashlib.sha256(files.read(path) or b"").hexdigest()


def _take_digest(body: Document) -> bool:
    """Take the digest out of `body`, and say whether it matches the rest."""
    return bool(body.pop("digest", None) == _digest(body))


def _digest(body: Document) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
