"""The files of a token store, and the manifest that lists them. See docs/reference/formats.md."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxresume.data.tokens import chat_counts
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.storage import documents, files
from jaxresume.storage.documents import Document
from jaxresume.storage.store import File, PathLike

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
# Not 3, which is one flipped bit from both of the others.
PARTS_FORMAT = 4
_TOKENIZER_KEYS = ("name", "vocab_size", "fingerprint", "end_of_text")


@dataclass(frozen=True)
class StoredFile:
    """One of a store's files, with the checksum that it had when it was written."""

    name: str  # below the store's folder
    file: File
    sha256: str

    @classmethod
    def checked(cls, store: str, name: str, file: File | None, written: Document) -> "StoredFile":
        """Raises `Refused` unless the file exists and has its full size."""
        if file is None:
            raise damaged(store, f"{name} is missing")
        if file.size != written["bytes"]:
            raise damaged(store, f"{name} has {file.size} bytes, not {written['bytes']}")
        return cls(name, file, written["sha256"])


def read_document(folder: PathLike, file: str) -> Document | None:
    """The manifest or the request in `folder`, in any format that a store may have."""
    path = files.Path(place(folder, file))
    document = documents.read(path, newest=PARTS_FORMAT)
    if document and document.get("format", CHAT_FORMAT) not in (CHAT_FORMAT, PARTS_FORMAT):
        raise documents.OddFormat(path, document["format"], document)
    return document


def format_for(tokenizer: Tokenizer) -> int:
    return CHAT_FORMAT if tokenizer.chat else documents.FORMAT


def describe_tokenizer(tokenizer: Tokenizer) -> Document:
    return {key: getattr(tokenizer, key) for key in _TOKENIZER_KEYS}


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """What a store keeps of its tokenizer, by file name."""
    found = {TOKENIZER: tokenizer.json.encode()} if tokenizer.json else {}
    return {**found, CHAT: tokenizer.chat.to_bytes()} if tokenizer.chat else found


def describe(folder: Path, tokenizer: Tokenizer) -> Document:
    """The manifest for the complete files in `folder`."""
    names = [TOKENS, ENDS, *([TOKENIZER] if tokenizer.json else [])]
    chat: Document = {}
    with files.reading(folder):
        if tokenizer.chat:
            names += [MASK, CHAT]
            ends, mask = np.fromfile(folder / ENDS, END_DTYPE), np.memmap(folder / MASK, bool, "r")
            counts = chat_counts.count(ends, int(np.count_nonzero(mask)))
            chat["chat"] = dataclasses.asdict(counts)
        sizes = {name: (folder / name).stat().st_size for name in names}
    manifest = {
        "format": format_for(tokenizer),
        "finished": True,
        "documents": sizes[ENDS] // END_DTYPE.itemsize,
        "tokens": sizes[TOKENS] // tokenizer.dtype.itemsize,
        **chat,
        "tokenizer": describe_tokenizer(tokenizer),
        "files": {name: {"bytes": sizes[name], "sha256": sha256(folder / name)} for name in names},
    }
    return {**manifest, "fingerprint": fingerprint(manifest)}


def sha256(path: Path) -> str:
    with files.reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(manifest: Mapping[str, Any]) -> str:
    parts = [manifest["tokenizer"][key] for key in ("fingerprint", "vocab_size", "end_of_text")]
    parts += [manifest["files"][file]["sha256"] for file in (TOKENS, ENDS)]
    if "chat" in manifest:
        parts += [manifest["files"][file]["sha256"] for file in (MASK, CHAT)]
        parts += [CHAT_FORMAT, manifest["documents"], sorted(manifest["chat"].items())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def require_valid(name: str, manifest: Document) -> None:
    """Refuse a damaged manifest of a finished store that is not in parts."""
    is_chat = manifest.get("format") == CHAT_FORMAT
    if is_chat != ("chat" in manifest):
        version = manifest.get("format", documents.FORMAT)
        raise damaged(name, f"{MANIFEST} has format version {version}, but other fields")
    known_files = {TOKENS, ENDS, TOKENIZER, *([MASK, CHAT] if is_chat else [])}
    try:
        is_valid = (
            manifest["fingerprint"] == fingerprint(manifest)
            and manifest["files"].keys() <= known_files
            and all(each.keys() >= {"bytes", "sha256"} for each in manifest["files"].values())
        )
    except (KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise damaged(name, f"{MANIFEST} is not as it was written")


def place(folder: PathLike, file: str) -> str:
    return os.path.join(os.path.expanduser(folder), file)


def damaged(name: str, how: str) -> Refused:
    """The error for a damaged store. `how` begins with the damaged file's name, if there is one."""
    if part := re.match(r"part-(\d+)", how):
        return Refused(
            f"The token store {name} is damaged: {how}. Copy that file again. Or delete "
            f"{part[0]}.json there, and run the prepare command of part {int(part[1])} again."
        )
    return Refused(
        f"The token store {name} is damaged: {how}. Copy it again, or delete it and prepare it "
        "again: the same text gives the same store."
    )
