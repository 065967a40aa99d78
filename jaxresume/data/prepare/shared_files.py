"""The files that all parts of a store share. The first part writes them, and the others compare.

No part reads all the input, so an input is identified by its name, its size and its `stamp`. That
is the bucket's checksum, or on a disk the hash of a sample.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence

from jaxresume.data.prepare import folder
from jaxresume.data.prepare.inputs import Named
from jaxresume.data.prepare.request import Request, difference_of_settings, with_stored_date
from jaxresume.data.tokens import manifest, parts
from jaxresume.errors import Refused
from jaxresume.storage import documents, files, ranged
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.storage.once import write_once

# The blocks that are sampled from all local inputs together. Up to 64 MiB, they cover every byte.
_SAMPLED_BLOCKS, _BLOCK_BYTES = 1024, 2**16


class SharedFiles:
    """Refused if `out` holds a store that was begun by another command."""

    def __init__(self, request: Request, listed: Sequence[Named], out: Path, count: int) -> None:
        self._out, self._listed, self._count = out, listed, count
        self.inputs = list(_described(listed))
        self.request = request
        if (before := self._stored()) is not None:
            self.request = with_stored_date(request, before)
            self._require_same(before, may_edit=True)
        own = {**self.request.settings(), "parts": count, "inputs": self.inputs}
        self._document = before or parts.sealed(own)
        self._is_stored = False
        self.splits = folder.splits(out, request.eval_fraction)
        self.manifests = [self._manifest_of(split) for split in range(len(self.splits))]

    @property
    def sizes(self) -> list[int]:
        """The inputs' sizes when the store was begun, so that an edit moves no part's boundary."""
        return [each["bytes"] for each in self._document["inputs"]]

    def store(self) -> None:
        """Write the shared files. Call it just before the part's own first write.

        It is that late so that a command which fails at once leaves `out` free for another.
        """
        if self._is_stored:
            return
        write_once(self._out / manifest.REQUEST, documents.to_bytes(self._document))
        if (found := self._stored()) and found != self._document:
            self._require_same(found, may_edit=False)
            raise Refused(f"Another part has just begun {self._out}. Run this command again.")
        contents = manifest.tokenizer_files(self.request.tokenizer)
        # The training split comes last, since it tells a reader that there are two splits.
        for split, own in reversed(list(zip(self.splits, self.manifests, strict=True))):
            files.make_folder(split)
            for name, content in (contents | {manifest.MANIFEST: documents.to_bytes(own)}).items():
                write_once(split / name, content)
        self._is_stored = True

    def allow_edit(self, number: int) -> None:
        """Record that this input was refused, so that every part accepts a change to it."""
        write_once(self._out / _mark(number, self.inputs[number]), b"")

    def _stored(self) -> Document | None:
        if (found := manifest.read_document(self._out, manifest.REQUEST)) is None:
            return None
        if found.get("format") != manifest.PARTS_FORMAT:
            raise folder.made_otherwise(self._out, "no --shard, on a disk")
        if not parts.is_sealed(found):
            raise manifest.damaged(str(self._out), f"{manifest.REQUEST} is not as it was written")
        return found

    def _require_same(self, before: Document, may_edit: bool) -> None:
        if before["parts"] != self._count:
            now = f", not I/{self._count}" * (self._count > 1)
            how: str | None = f"--shard I/{before['parts']}{now}"
        else:
            how = difference_of_settings(before, self.request) or self._difference(before, may_edit)
        if how:
            raise folder.made_otherwise(self._out, how)

    def _difference(self, before: Document, may_edit: bool) -> str | None:
        old = before["inputs"]
        if len(old) != len(self.inputs):
            return f"another number of input files ({len(old)}, not {len(self.inputs)})"
        marks = set(files.names(self._out)) if may_edit and old != self.inputs else set()
        edited = {number for number, was in enumerate(old) if marks and _mark(number, was) in marks}
        # The files' sizes decide which blocks are sampled, so sample again with the old sizes.
        now = self.inputs = list(_described(self._listed, old)) if edited else self.inputs
        others = [x for x in range(len(old)) if old[x] != now[x] and x not in edited]
        if not others:
            return None
        number = next((x for x in others if old[x]["bytes"] != now[x]["bytes"]), others[0])
        was, name = old[number], self._listed[number].name
        if was["stamp"].partition(":")[0] != now[number]["stamp"].partition(":")[0]:
            return f"{was['name']} from another kind of storage than {name}"
        return f"other content ({was['name']}, as it was then) in place of {name}"

    def _manifest_of(self, split: int) -> Document:
        request = self.request
        contents = manifest.tokenizer_files(request.tokenizer)
        name = {"name": self._document["tokenizer"]}  # Machines may keep it in different places.
        return parts.sealed(
            {
                "parts": self._count,
                "request": self._document["digest"],
                "held_out": bool(split),
                "tokenizer": manifest.describe_tokenizer(request.tokenizer) | name,
                "begin_of_text": list(request.begin if request.add_bos else ()),
                "files": {file: parts.describe(content) for file, content in contents.items()},
            }
        )


def _mark(number: int, described: Document) -> str:
    return f"{folder.REFUSED}{number:05}-{parts.digest(described)[:16]}"


def _described(listed: Sequence[Named], before: Sequence[Document] = ()) -> Iterator[Document]:
    sizes = [each["bytes"] for each in before] or [each.file.size for each in listed]
    step = max(sum(sizes) // _SAMPLED_BLOCKS, _BLOCK_BYTES)
    passed = 0
    for named, size in zip(listed, sizes, strict=True):
        file = named.file
        if ranged.is_remote(file):
            stamp = f"crc32c:{file.crc32c}" if file.crc32c else f"generation:{file.generation}"
        else:
            # A block may begin in the file before this one.
            blocks = range(-(passed % step), file.size, step)
            extents = [
                ranged.Extent(file, max(at, 0), _BLOCK_BYTES + min(at, 0))
                for at in blocks
                if at + _BLOCK_BYTES > 0
            ]
            digest = hashlib.sha256()
            for extent in extents:
                digest.update(ranged.read([extent])[0])
            stamp = f"sample:{digest.hexdigest()[:32]}"
        passed += size
        yield {"name": os.path.basename(named.name), "bytes": file.size, "stamp": stamp}
