"""`manifest.json`: what a checkpoint should hold, so that damage to any part of it shows."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Literal

from jaxresume.checkpoint.facts import BATCH_RAMP, RunFacts, Spec
from jaxresume.checkpoint.retention import Stock
from jaxresume.errors import Error, Refused
from jaxresume.storage import documents, files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

NAME = "manifest.json"
# A checkpoint gets the lowest format that can describe it. Each format includes the earlier ones.
_WHOLE, _WITH_FROZEN, _WITH_PIPELINE, _WITH_ON_SPIKE, _WITH_RAMP = _FORMATS = 1, 2, 4, 8, 16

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
class Frozen:
    """A step's reference to the copy of the run's frozen leaves."""

    digest: str  # the copy's name
    leaves: list[str]  # all that the copy holds
    changed: list[str]  # those with other values at this step, which it holds itself


@dataclass(frozen=True)
class Manifest:
    """It describes every leaf of the state, also those in a frozen copy. `files` are its own."""

    step: int
    leaves: dict[str, Leaf]
    digests: dict[str, str]
    not_finite: list[str]
    files: dict[str, Document]
    run: RunFacts
    frozen: Frozen | None = None

    @property
    def bytes(self) -> int:
        return sum(file["size"] for file in self.files.values())

    @property
    def in_frozen_copy(self) -> set[str]:
        """The leaves whose values are not in this checkpoint's own files."""
        return set(self.frozen.leaves) - set(self.frozen.changed) if self.frozen else set()

    @property
    def stock(self) -> Stock:
        is_milestone = "milestone" in self.run.reasons
        stock = Stock(frozenset(self.not_finite), is_milestone, goal=self.run.retention.goal)
        if watch := self.run.watch:
            return replace(stock, earliest=watch.since, reach=tuple(watch.reach))
        return stock


def write(path: Path, manifest: Manifest) -> None:
    body = json.loads(json.dumps(asdict(manifest)))
    version = _WITH_FROZEN if manifest.frozen else _WHOLE
    if manifest.run.conditions.is_pipeline:
        version = _WITH_PIPELINE
    if manifest.run.watch:
        version = _WITH_ON_SPIKE
    else:
        del body["run"]["watch"]
    if BATCH_RAMP in manifest.run.conditions.stream:
        version = _WITH_RAMP
    if not manifest.frozen:
        del body["frozen"]
    documents.write(path / NAME, {"format": version, **body, "digest": _digest(body, version)})


def read(path: Path) -> Manifest:
    if (content := files.read(path / NAME)) is None:
        raise Damaged(f"{NAME} is missing")
    body = _checked(content, path / NAME)
    body["leaves"] = {name: Leaf(**leaf) for name, leaf in body["leaves"].items()}
    if "frozen" in body:
        body["frozen"] = Frozen(**body["frozen"])
    return Manifest(**{**body, "run": RunFacts.from_json(body["run"])})


def list_files(path: Path) -> dict[str, Document]:
    """Each file's size and hash. Files of arrays get no hash: the leaves' digests cover them."""
    listed: dict[str, Document] = {}
    for name, size in files.sizes(path).items():
        listed[name] = {"size": size}
        if "/d/" not in name:
            listed[name]["sha256"] = _hash_of(path / name)
    return listed


def check_files(path: Path, manifest: Manifest, *, hashes: bool = True) -> None:
    found = files.sizes(path)
    for name, written in manifest.files.items():
        if name not in found:
            raise Damaged(f"{name} is missing")
        if found[name] != written["size"]:
            raise Damaged(f"{name} has {found[name]} bytes instead of {written['size']}")
    hashed = [name for name, written in manifest.files.items() if hashes and "sha256" in written]
    for name, content in zip(hashed, files.read_each([path / x for x in hashed]), strict=True):
        if hashlib.sha256(content or b"").hexdigest() != manifest.files[name]["sha256"]:
            raise Damaged(f"{name} does not match its digest")


def _hash_of(path: Path) -> str:
    return hashlib.sha256(files.read(path) or b"").hexdigest()


def _checked(content: bytes, file: Path) -> Document:
    """The manifest's fields, without its format and its digest."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = None
    version = body.pop("format", None) if isinstance(body, dict) else None
    if not isinstance(version, int) or version < 1:
        raise Damaged(f"{NAME} is not readable JSON")
    digest = body.pop("digest", None)
    # The digest tells which format was written, whatever has happened to the number.
    written = next((each for each in _FORMATS if _digest(body, each) == digest), None)
    if version == written:
        return dict(body)
    if written and _one_bit_apart(version, written):
        raise Damaged(f"the format version in {NAME} has turned to {version}")
    if version not in _FORMATS:
        raise documents.too_new(file, version, _FORMATS[-1])
    if written:
        raise Refused(
            f"{file} has format version {version}, but it was written with version {written}. "
            "Change the number back."
        )
    raise Damaged(f"{NAME} does not match its own digest")


def _one_bit_apart(one: int, other: int) -> bool:
    """Whether the two numbers differ in one bit when they are written as text."""
    first, second = (int.from_bytes(str(number).encode()) for number in (one, other))
    return (first ^ second).bit_count() == 1


def _digest(body: Document, version: int) -> str:
    """The manifest's own digest."""
    # From format 2 on it covers the format's number. Otherwise an older jaxresume would take a
    # newer number for a flipped bit.
    covered = body if version == _WHOLE else {**body, "format": version}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()
