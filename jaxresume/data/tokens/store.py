"""A finished token store, on a disk or in a bucket, whole or in parts."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxresume.data.changes.watch import Watch
from jaxresume.data.chat.format import ChatFormat
from jaxresume.data.joined import Extent, JoinedArray, open_array
from jaxresume.data.tokens import chat_counts, parts
from jaxresume.data.tokens.chat_counts import ChatCounts
from jaxresume.data.tokens.ends import DocumentEnds
from jaxresume.data.tokens.manifest import (
    CHAT,
    END_DTYPE,
    ENDS,
    EVAL,
    MANIFEST,
    MASK,
    PARTS_FORMAT,
    REQUEST,
    TOKENIZER,
    TOKENS,
    TRAIN,
    StoredFile,
    damaged,
    fingerprint,
    place,
    read_document,
    require_valid,
)
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import documents, files, ranged
from jaxresume.storage.documents import Document

# Part of the format. Parts whose tokens and ends each come to no more than this are read through,
# and get the fingerprint of a store made in one go.
ONE_FINGERPRINT_UP_TO = 256 * 2**20
_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Store:
    """One split of a finished store. Pickling it leaves out the arrays."""

    name: str
    manifest: Mapping[str, Any]
    files: Mapping[str, Sequence[StoredFile]]  # such as tokens.bin: one, or one for each segment
    begin: tuple[int, ...] = ()  # what --add-bos put before each document
    watch: Watch = field(default_factory=Watch, compare=False)

    @property
    def fingerprint(self) -> str:
        return str(self.manifest["fingerprint"])

    @property
    def fingerprint_kind(self) -> str:
        """Stores of the same tokens have the same fingerprint only if this is the same too."""
        return str(self.manifest.get("fingerprint_kind", "store"))

    @property
    def chat(self) -> ChatCounts | None:
        """None for a store of plain text."""
        return ChatCounts(**self.manifest["chat"]) if "chat" in self.manifest else None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            **self.manifest["tokenizer"],
            json=self._bytes_of(TOKENIZER).decode() if TOKENIZER in self.files else None,
            begin=self.begin,
            chat=ChatFormat.from_bytes(self._bytes_of(CHAT)) if CHAT in self.files else None,
        )

    @functools.cached_property
    def tokens(self) -> JoinedArray:
        return self._joined(TOKENS, self.tokenizer.dtype)

    @functools.cached_property
    def ends(self) -> DocumentEnds:
        """Document d is `tokens[ends[d - 1]:ends[d]]`."""
        return DocumentEnds(
            self._joined(ENDS, END_DTYPE),
            [each.file.size // END_DTYPE.itemsize for each in self.files[ENDS]],
            [each.file.size // self.tokenizer.dtype.itemsize for each in self.files[TOKENS]],
        )

    @functools.cached_property
    def mask(self) -> JoinedArray:
        """Of a chat store: 1 for each token that counts in the loss."""
        return self._joined(MASK, np.dtype(np.uint8))

    def size_of(self, file: str) -> int:
        return sum(each.file.size for each in self.files[file])

    def verify(self, file: str) -> None:
        for _ in self.checked_chunks(file):
            pass

    def checked_chunks(self, file: str) -> Iterator[memoryview]:
        """The bytes of one array. Raises at the end of a segment that fails its checksum."""
        array = self.ends.stored if file == ENDS else self.tokens if file == TOKENS else self.mask
        step = _CHUNK_BYTES // array.dtype.itemsize
        chunks = (array[at : at + step].view(np.uint8).data for at in range(0, len(array), step))
        held = memoryview(b"")
        for stored in self.files[file]:
            digest, left = hashlib.sha256(), stored.file.size
            while left:
                held = held or next(chunks)
                own, held = held[:left], held[left:]
                digest.update(own)
                left -= len(own)
                yield own
            self._require_checksum(stored, digest.hexdigest())

    def _bytes_of(self, file: str) -> bytes:
        (stored,) = self.files[file]
        (content,) = ranged.read_whole([stored.file])
        self._require_checksum(stored, hashlib.sha256(content).hexdigest())
        return content

    def _require_checksum(self, stored: StoredFile, found: str) -> None:
        if found != stored.sha256:
            raise damaged(self.name, f"{stored.name} does not match its checksum")

    def _joined(self, file: str, dtype: np.dtype) -> JoinedArray:
        return open_array([Extent.of(each.file) for each in self.files[file]], dtype, self.watch)

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.name, self.manifest, self.files, self.begin)


def is_store(name: str) -> bool:
    """Whether `name` is a token store, finished or not, or the folder of a store's two splits."""
    return any(_exists(name, file) for file in (MANIFEST, REQUEST, f"{TRAIN}/{MANIFEST}"))


def held_out_part(name: str) -> str:
    """What `name` means as evaluation data: the `eval` split, if the store has two splits."""
    return os.path.join(name, EVAL) if _exists(name, f"{TRAIN}/{MANIFEST}") else name


def find(name: str, verify_up_to: int) -> Store:
    """The store that `name` means. Arrays of up to `verify_up_to` bytes are checked in full.

    With 0, the arrays of a store that is not in parts are opened only when they are used.
    """
    folder = os.path.join(name, TRAIN) if _exists(name, f"{TRAIN}/{MANIFEST}") else name
    manifest = _read_manifest(name, folder)
    if os.path.isdir(local := Path(os.path.expanduser(folder))):
        folder = str(local.absolute())  # The program may change its working directory.
    in_parts = manifest.get("format") == PARTS_FORMAT
    store = (_in_parts if in_parts else _whole)(name, folder, manifest)
    _ = store.tokenizer
    # Opened before the checksums are compared, so that no change can fall between the two.
    if verify_up_to:
        _ = store.tokens, store.ends, store.chat and store.mask
    if not (in_parts and store.fingerprint_kind == "store"):  # Then they have been read already.
        for file in _arrays(store):
            if store.size_of(file) <= verify_up_to:
                store.verify(file)
    return store


def _read_manifest(name: str, folder: str) -> Document:
    manifest = read_document(folder, MANIFEST)
    if manifest is None and not _exists(folder, REQUEST):
        raise Refused(f"{name} is not a token store. Make one with `jaxresume prepare`.")
    if manifest is None or manifest.get("finished") is False:
        raise Refused(
            f"The token store {name} is not finished. If `jaxresume prepare` is still running, "
            "wait for it; if not, run the same prepare command again, and it will continue."
        )
    return manifest


def _whole(name: str, folder: str, manifest: Document) -> Store:
    require_valid(name, manifest)
    found = {
        file: [StoredFile.checked(name, file, files.find(place(folder, file)), written)]
        for file, written in manifest["files"].items()
    }
    return Store(name, manifest, found, _begin_of_text(folder, manifest))


def _in_parts(name: str, folder: str, manifest: Document) -> Store:
    """Open a store of parts, with a manifest in the same form as that of any other store."""
    found = parts.read(name, folder, manifest)
    if not found.documents:
        raise Refused(
            f"The token store {name} has no documents in any part: the input is empty or left "
            "out, or --eval-fraction leaves none in this split. Prepare it again, with a new --out."
        )
    whole = {
        "tokenizer": manifest["tokenizer"],
        "documents": found.documents,
        "tokens": found.tokens,
        "skipped": found.skipped,
    }
    store = Store(name, whole, found.files, tuple(manifest["begin_of_text"]))
    if max(store.size_of(TOKENS), store.size_of(ENDS)) <= ONE_FINGERPRINT_UP_TO:
        checksums = {file: _sha256_as_one_file(store, file) for file in _arrays(store)}
    else:
        whole["fingerprint_kind"] = f"{manifest['parts']} parts"
        checksums = {x: parts.digest([y.sha256 for y in found.files[x]]) for x in _arrays(store)}
    whole["files"] = manifest["files"] | {file: {"sha256": x} for file, x in checksums.items()}
    if CHAT in found.files:
        whole["chat"] = dataclasses.asdict(chat_counts.count(store.ends[:], found.counted_tokens))
    whole["fingerprint"] = fingerprint(whole)
    return store


def _sha256_as_one_file(store: Store, file: str) -> str:
    digest, step = hashlib.sha256(), _CHUNK_BYTES // END_DTYPE.itemsize
    if file == ENDS:  # Each segment counts them from its own start.
        store.verify(ENDS)
        for at in range(0, len(store.ends), step):
            digest.update(store.ends[at : at + step].astype(END_DTYPE).data)
    else:
        for chunk in store.checked_chunks(file):
            digest.update(chunk)
    return digest.hexdigest()


def _arrays(store: Store) -> list[str]:
    return [file for file in (TOKENS, ENDS, MASK) if file in store.files]


def _begin_of_text(folder: str, manifest: Document) -> tuple[int, ...]:
    """The tokens that --add-bos added. Format 1 records them only in prepare.json."""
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


def _exists(folder: str, file: str) -> bool:
    return files.find(place(folder, file)) is not None
