"""Add documents to an unfinished store, and finish it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxresume.data.prepare import transcripts
from jaxresume.data.prepare.transcripts import Transcript
from jaxresume.data.tokens import store
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.storage import documents, files


@dataclass(frozen=True)
class Size:
    documents: int = 0
    tokens: int = 0


class PartWriter:
    """Goes on from `size`, and drops whatever an earlier process wrote beyond it."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, begin: Sequence[int], size: Size
    ) -> None:
        self.size = size
        self._folder, self._tokenizer, self._begin = folder, tokenizer, begin
        files.make_folder(files.Path(folder))
        unfinished = {"format": store.format_for(tokenizer), "finished": False}
        documents.write(files.Path(folder / store.MANIFEST), unfinished)
        if tokenizer.json:
            files.write(files.Path(folder / store.TOKENIZER), tokenizer.json.encode())
        kept_bytes = {
            store.TOKENS: size.tokens * tokenizer.dtype.itemsize,
            store.ENDS: size.documents * store.END_DTYPE.itemsize,
        }
        if tokenizer.chat:
            files.write(files.Path(folder / store.CHAT), tokenizer.chat.to_bytes())
            kept_bytes[store.MASK] = size.tokens
        for name, count in kept_bytes.items():
            self._cut(name, count)
        self._growing = list(kept_bytes)

    def add(self, texts: Sequence[str]) -> None:
        if texts:
            self._add(*self._tokenizer.encode_documents(texts, self._begin))

    def add_conversations(self, conversations: Sequence[Transcript]) -> None:
        if conversations:
            tokens, lengths, mask = transcripts.encode(self._tokenizer, conversations)
            self._append(store.MASK, mask)
            self._add(tokens, lengths)

    def sync(self) -> None:
        # Not the whole folder: it may hold a volume's lost+found, which only root can read.
        for name in (*self._growing, "."):
            descriptor = os.open(self._folder / name, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def finish(self) -> None:
        manifest = store.describe(self._folder, self._tokenizer)
        documents.write(files.Path(self._folder / store.MANIFEST), manifest)

    def _add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        ends = (self.size.tokens + np.cumsum(lengths)).astype(store.END_DTYPE)
        self._append(store.TOKENS, tokens)
        self._append(store.ENDS, ends)
        self.size = Size(self.size.documents + len(ends), int(ends[-1]))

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
