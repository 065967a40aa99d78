"""The files of a token store. They are a stored format: see docs/tokens.md."""

import dataclasses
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
from jaxresume.data.chat.format import ChatFormat
from jaxresume.data.tokens import chat_counts
from jaxresume.data.tokens.chat_counts import ChatCounts
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import copies, documents, files
from jaxresume.storage.documents import Document

MANIFEST = "token-store.json"
REQUEST = "prepare.json"
TOKENS = "tokens.bin"
ENDS = "ends.bin"
TOKENIZER = "tokenizer.json"
MASK = "mask.bin"
CHAT = "chat.json"
TRAIN, EVAL = "train", "eval"
END_DTYPE = np.dtype("<i8")
# A reader of format 1 must refuse a chat store: it would train on it without the mask.
CHAT_FORMAT = 2
_TOKENIZER_KEYS = ("name", "vocab_size", "fingerprint", "end_of_text")


@dataclass(frozen=True)
class Store:
    """A finished store on a local disk. It is pickled without its contents."""

    name: str
    manifest: Mapping[str, Any]
    paths: Mapping[str, Path]
    begin: tuple[int, ...] = ()  # what --add-bos put before each document
    watch: Watch = field(default_factory=Watch, compare=False)

    @property
    def fingerprint(self) -> str:
        return str(self.manifest["fingerprint"])

    @property
    def chat(self) -> ChatCounts | None:
        """None for a store of plain text."""
        return ChatCounts(**self.manifest["chat"]) if "chat" in self.manifest else None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            **self.manifest["tokenizer"],
            json=self._bytes_of(TOKENIZER).decode() if TOKENIZER in self.paths else None,
            begin=self.begin,
            chat=ChatFormat.from_bytes(self._bytes_of(CHAT)) if self.chat else None,
        )

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        return self._mapped(TOKENS, self.tokenizer.dtype)

    @functools.cached_property
    def ends(self) -> NDArray[np.int64]:
        """Document d is `tokens[ends[d - 1]:ends[d]]`."""
        return self._mapped(ENDS, END_DTYPE)

    @functools.cached_property
    def mask(self) -> NDArray[np.uint8]:
        """Of a chat store: 1 for each token that counts in the loss."""
        return self._mapped(MASK, np.dtype(np.uint8))

    def verify(self, file: str) -> None:
        if sha256(self.paths[file]) != self.manifest["files"][file]["sha256"]:
            raise _damaged(self.name, f"{file} does not match its checksum")

    def _bytes_of(self, file: str) -> bytes:
        with files.reading(self.paths[file]):
            return self.paths[file].read_bytes()

    def _mapped(self, file: str, dtype: np.dtype) -> np.ndarray:
        path = self.paths[file]
        with files.reading(path):
            return self.watch.add_array(path, lambda: np.memmap(path, dtype, "r"))

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.name, self.manifest, self.paths, self.begin)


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
    paths = _local(name, folder, manifest["files"])
    store = Store(name, manifest, paths, _begin_of_text(folder, manifest))
    whole = [file for file in (TOKENIZER, CHAT) if file in paths]
    for file in whole:
        store.verify(file)
    # Opened before the checksums are compared, so that no change can fall between the two.
    if verify_up_to and manifest["files"][ENDS]["bytes"]:
        _ = store.tokens, store.ends, store.chat and store.mask
    for file, described in manifest["files"].items():
        if described["bytes"] <= verify_up_to and file not in whole:
            store.verify(file)
    return store


def read_document(folder: str | Path, file: str) -> Document | None:
    """The manifest or the request in `folder`, in any format that a store may have."""
    return documents.read(files.Path(_place(str(folder), file)), newest=CHAT_FORMAT)


def format_for(tokenizer: Tokenizer) -> int:
    return CHAT_FORMAT if tokenizer.chat else documents.FORMAT


def describe(folder: Path, tokenizer: Tokenizer) -> Document:
    """The manifest for the complete files in `folder`."""
    names = [TOKENS, ENDS, *([TOKENIZER] if tokenizer.json else [])]
    chat: Document = {}
    with files.reading(folder):
        if tokenizer.chat:
            names += [MASK, CHAT]
            ends, mask = np.fromfile(folder / ENDS, END_DTYPE), np.memmap(folder / MASK, bool, "r")
            chat["chat"] = dataclasses.asdict(chat_counts.count(ends, mask))
        sizes = {name: (folder / name).stat().st_size for name in names}
    manifest = {
        "format": format_for(tokenizer),
        "finished": True,
        "documents": sizes[ENDS] // END_DTYPE.itemsize,
        "tokens": sizes[TOKENS] // tokenizer.dtype.itemsize,
        **chat,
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
    if manifest.get("format") == CHAT_FORMAT:
        parts += [manifest["files"][file]["sha256"] for file in (MASK, CHAT)]
        parts += [CHAT_FORMAT, manifest["documents"], sorted(manifest["chat"].items())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _read_manifest(name: str, folder: str) -> Document:
    manifest = read_document(folder, MANIFEST)
    if manifest is None and not _exists(folder, REQUEST):
        raise Refused(f"{name} is no token store. Make one with `jaxresume prepare`.")
    if manifest is None or manifest.get("finished") is False:
        raise Refused(
            f"The token store {name} is not finished. If `jaxresume prepare` is still running, "
            "wait for it; if not, run the same prepare command again, and it will go on."
        )
    is_chat = manifest.get("format") == CHAT_FORMAT
    if is_chat != ("chat" in manifest):
        version = manifest.get("format", documents.FORMAT)
        raise _damaged(name, f"{MANIFEST} has format version {version}, and another's fields")
    known_files = {TOKENS, ENDS, TOKENIZER, *([MASK, CHAT] if is_chat else [])}
    try:
        sound = (
            manifest["fingerprint"] == _fingerprint(manifest)
            and manifest["files"].keys() <= known_files
            and all(each.keys() >= {"bytes", "sha256"} for each in manifest["files"].values())
        )
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise _damaged(name, f"{MANIFEST} is not as it was written")
    return manifest


def _begin_of_text(folder: str, manifest: Document) -> tuple[int, ...]:
    """Format 1 notes --add-bos only in the request, which lies above the parts of a split store."""
    if "chat" in manifest or TOKENIZER not in manifest["files"]:
        return ()
    above, last = os.path.split(folder.rstrip("/"))
    try:
        request = read_document(folder, REQUEST)
        if request is None and last in (TRAIN, EVAL):
            request = read_document(above, REQUEST)
    except documents.Malformed as error:  # Training does not need that file.
        log.warning(f"{error} So prompts get no BOS token, even if the store has one.")
        return ()
    if not request or request.get("tokenizer_sha256") != manifest["files"][TOKENIZER]["sha256"]:
        return ()
    return tuple(request.get("begin_of_text", ()))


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
