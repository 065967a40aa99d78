"""The files of a token store. They are a stored format: see docs/tokens.md."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.changes.watch import Watch
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.storage import copies, documents, files
from jaxresume.storage.documents import Document

MANIFEST = "token-store.json"
REQUEST = "prepare.json"
TOKENS = "tokens.bin"
ENDS = "ends.bin"
TOKENIZER = "tokenizer.json"
TRAIN, EVAL = "train", "eval"
END_DTYPE = np.dtype("<i8")
_TOKENIZER_KEYS = ("name", "vocab_size", "fingerprint", "end_of_text")


@dataclass(frozen=True)
class Store:
    """A finished store on a local disk. It is pickled without its contents."""

    name: str
    manifest: Mapping[str, Any]
    paths: Mapping[str, Path]
    watch: Watch = field(default_factory=Watch, compare=False)

    @property
    def fingerprint(self) -> str:
        return str(self.manifest["fingerprint"])

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        text = None
        if path := self.paths.get(TOKENIZER):
            with files.reading(path):
                text = path.read_bytes().decode()
        return Tokenizer(**self.manifest["tokenizer"], json=text)

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        return self._mapped(TOKENS, self.tokenizer.dtype)

    @functools.cached_property
    def ends(self) -> NDArray[np.int64]:
        """Document d is `tokens[ends[d - 1]:ends[d]]`."""
        return self._mapped(ENDS, END_DTYPE)

    def verify(self, file: str) -> None:
        if sha256(self.paths[file]) != self.manifest["files"][file]["sha256"]:
            raise _damaged(self.name, f"{file} does not match its checksum")

    def _mapped(self, file: str, dtype: np.dtype) -> np.ndarray:
        path = self.paths[file]
        with files.reading(path):
            return self.watch.add_array(path, lambda: np.memmap(path, dtype, "r"))

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.name, self.manifest, self.paths)


def is_store(name: str) -> bool:
    """True also while it is unfinished, and for a folder with a train and an eval part."""
    return any(_exists(name, file) for file in (MANIFEST, REQUEST, f"{TRAIN}/{MANIFEST}"))


def held_out_part(name: str) -> str:
    """What `name` means as evaluation data: of a store with a split, never the training part."""
    return os.path.join(name, EVAL) if _exists(name, f"{TRAIN}/{MANIFEST}") else name


def find(name: str, verify_up_to: int) -> Store:
    """The store that `name` means. Files of up to `verify_up_to` bytes are checked in full.

    With 0, the tokens are not opened until they are asked for.
    """
    folder = os.path.join(name, TRAIN) if _exists(name, f"{TRAIN}/{MANIFEST}") else name
    manifest = _read_manifest(name, folder)
    store = Store(name, manifest, _local(name, folder, manifest["files"]))
    # Opened before the checksums are compared, so that no change can fall between the two.
    if verify_up_to and manifest["files"][ENDS]["bytes"]:
        _ = store.tokens, store.ends
    for file, described in manifest["files"].items():
        if described["bytes"] <= verify_up_to or file == TOKENIZER:
            store.verify(file)
    return store


def describe(folder: Path, tokenizer: Tokenizer) -> Document:
    """The manifest for the complete files in `folder`."""
    names = [TOKENS, ENDS, *([TOKENIZER] if tokenizer.json else [])]
    with files.reading(folder):
        sizes = {name: (folder / name).stat().st_size for name in names}
    manifest = {
        "finished": True,
        "documents": sizes[ENDS] // END_DTYPE.itemsize,
        "tokens": sizes[TOKENS] // tokenizer.dtype.itemsize,
        "tokenizer": {key: getattr(tokenizer, key) for key in _TOKENIZER_KEYS},
        "files": {name: {"bytes": sizes[name], "sha256": sha256(folder / name)} for name in names},
    }
    return {**manifest, "fingerprint": _fingerprint(manifest)}


def sha256(path: Path) -> str:
    with files.reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fingerprint(manifest: Mapping[str, Any]) -> str:
    parts = [manifest["tokenizer"][key] for key in ("fingerprint", "vocab_size", "end_of_text")]
    parts += [manifest["files"][file]["sha256"] for file in (TOKENS, ENDS)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _read_manifest(name: str, folder: str) -> Document:
    manifest = documents.read(files.Path(_place(folder, MANIFEST)))
    if manifest is None and not _exists(folder, REQUEST):
        raise Refused(f"{name} is no token store. Make one with `jaxresume prepare`.")
    if manifest is None or manifest.get("finished") is False:
        raise Refused(
            f"The token store {name} is not finished. If `jaxresume prepare` is still running, "
            "wait for it; if not, run the same prepare command again, and it will go on."
        )
    try:
        sound = (
            manifest["fingerprint"] == _fingerprint(manifest)
            and manifest["files"].keys() <= {TOKENS, ENDS, TOKENIZER}
            and all(each.keys() >= {"bytes", "sha256"} for each in manifest["files"].values())
        )
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise _damaged(name, f"{MANIFEST} is not as it was written")
    return manifest


def _local(name: str, folder: str, expected: Mapping[str, Any]) -> dict[str, Path]:
    """The files on this machine, once each is known to be there at its full size."""
    found = {file: each for file in expected if (each := files.find(_place(folder, file)))}
    for file, described in expected.items():
        if file not in found:
            raise _damaged(name, f"{file} is missing")
        if found[file].size != described["bytes"]:
            raise _damaged(name, f"{file} has {found[file].size} bytes, not {described['bytes']}")
    return dict(zip(found, copies.fetch(list(found.values())), strict=True))


def _place(folder: str, file: str) -> str:
    return os.path.join(os.path.expanduser(folder), file)


def _exists(folder: str, file: str) -> bool:
    return files.find(_place(folder, file)) is not None


def _damaged(name: str, how: str) -> Refused:
    return Refused(
        f"The token store {name} is damaged: {how}. Copy it again, or delete it and prepare it "
        "again: the same text gives the same store."
    )
