"""Write a whole store on a disk. Its files grow, and a bookmark says how much of them counts."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxresume.data.prepare.bookmark import BOOKMARK, Bookmark, Size
from jaxresume.data.prepare.encoder import Encoded
from jaxresume.data.tokens import manifest
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.storage import documents, files


class GrowingWriter:
    """Continues from `at`, and drops whatever an earlier process wrote after it."""

    most_unsaved_tokens = 0

    def __init__(
        self, out: Path, splits: Sequence[Path], tokenizer: Tokenizer, at: Bookmark
    ) -> None:
        self._out = out
        self._splits = [
            _Split(x, tokenizer, size) for x, size in zip(splits, at.sizes, strict=True)
        ]

    def add(self, splits: Sequence[Encoded | None]) -> None:
        for split, encoded in zip(self._splits, splits, strict=True):
            if encoded:
                split.add(encoded)

    def save(self, at: Bookmark) -> None:
        for split in self._splits:
            split.sync()
        documents.write(files.Path(self._out / BOOKMARK), at.to_document())

    def note_refusal(self, at: Bookmark) -> None:
        self.save(at.before_refused_input())

    def finish(self) -> None:
        for split in reversed(self._splits):  # The first one is last: it marks the whole as done.
            split.finish()


class _Split:
    def __init__(self, folder: Path, tokenizer: Tokenizer, size: Size) -> None:
        self._folder, self._tokenizer, self._tokens = folder, tokenizer, size.tokens
        files.make_folder(files.Path(folder))
        unfinished = {"format": manifest.format_for(tokenizer), "finished": False}
        documents.write(files.Path(folder / manifest.MANIFEST), unfinished)
        for name, content in manifest.tokenizer_files(tokenizer).items():
            files.write(files.Path(folder / name), content)
        kept_bytes = {
            manifest.TOKENS: size.tokens * tokenizer.dtype.itemsize,
            manifest.ENDS: size.documents * manifest.END_DTYPE.itemsize,
        }
        if tokenizer.chat:
            kept_bytes[manifest.MASK] = size.tokens
        for name, count in kept_bytes.items():
            self._cut(name, count)
        self._growing = list(kept_bytes)

    def add(self, encoded: Encoded) -> None:
        for name, array in encoded.as_stored(self._tokens).items():
            self._append(name, array)
        self._tokens += len(encoded.tokens)

    def sync(self) -> None:
        # Not the whole folder: it may hold a volume's lost+found, which only root can read.
        for name in (*self._growing, "."):
            descriptor = os.open(self._folder / name, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def finish(self) -> None:
        described = manifest.describe(self._folder, self._tokenizer)
        documents.write(files.Path(self._folder / manifest.MANIFEST), described)

    def _append(self, name: str, array: np.ndarray) -> None:
        with open(self._folder / name, "ab") as file:
            file.write(array.data)

    def _cut(self, name: str, count: int) -> None:
        with open(self._folder / name, "ab") as file:
            if (found := os.fstat(file.fileno()).st_size) < count:
                raise Refused(
                    f"{file.name} has {found} bytes, but {count} were written to it. "
                    "Delete the unfinished store, and prepare it again."
                )
            file.truncate(count)
