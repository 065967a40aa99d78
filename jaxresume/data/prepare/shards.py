"""Tokenize the inputs a shard at a time. A shard is finished once a bookmark says so."""

import dataclasses
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from jaxresume.data.prepare.bad_records import NONE_SKIPPED, BadRecord, Skipped
from jaxresume.data.prepare.conversations import chat_field
from jaxresume.data.prepare.inputs import Input
from jaxresume.data.prepare.request import Request
from jaxresume.data.prepare.special_tokens import SpecialTokenWarnings
from jaxresume.data.prepare.texts import read_documents, read_records
from jaxresume.data.prepare.transcripts import Transcriber, Transcript
from jaxresume.data.prepare.writer import PartWriter, Size
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import documents, files

BOOKMARK = "bookmark.json"
SHARD_TOKENS = 2**22
_BATCH_CHARACTERS = 2**18
_BATCH_DOCUMENTS = 4096

_Entry = str | Transcript | BadRecord
_Kept = TypeVar("_Kept", str, Transcript)


@dataclass(frozen=True)
class Bookmark:
    """How far the work has come, with the size of each part of the store."""

    sizes: Sequence[Size]
    sizes_before_input: Sequence[Size]
    input: int = 0
    read: int = 0  # documents of that input, the empty and the bad ones too
    refused: bool = False  # That input was bad, so it and the later ones may change.
    skipped: Skipped = NONE_SKIPPED
    skipped_before_input: Skipped = NONE_SKIPPED

    def write(self, out: Path) -> None:
        document = dataclasses.asdict(self)
        if not self.skipped.count:
            del document["skipped"], document["skipped_before_input"]
        documents.write(files.Path(out / BOOKMARK), document)

    @classmethod
    def read_from(cls, out: Path) -> "Bookmark | None":
        if (found := documents.read(files.Path(out / BOOKMARK))) is None:
            return None
        for key in ("sizes", "sizes_before_input"):
            found[key] = [Size(**size) for size in found[key]]
        for key in ("skipped", "skipped_before_input"):
            found[key] = Skipped(**found.get(key, {}))
        return cls(**found)

    @classmethod
    def at_start_of(cls, input: int, sizes: Sequence[Size], skipped: Skipped) -> "Bookmark":
        return cls(sizes, sizes, input, skipped=skipped, skipped_before_input=skipped)


@dataclass(frozen=True)
class PrepareProgress:
    bytes_read: int
    bytes_in_all: int
    documents: int
    tokens: int


def write_shards(
    request: Request,
    out: Path,
    writers: Sequence[PartWriter],
    at: Bookmark,
    on_progress: Callable[[PrepareProgress], None],
) -> Skipped:
    def finish_shard(bookmark: Bookmark) -> None:
        for writer in writers:
            writer.sync()
        bookmark.write(out)

    starts = [0, *itertools.accumulate(source.size for source in request.inputs)]
    finished = total(at.sizes).tokens
    warnings = SpecialTokenWarnings(request)
    transcriber = Transcriber(request.tokenizer.chat) if request.tokenizer.chat else None
    try:
        for source in request.inputs[at.input :]:
            empty = 0
            for batch, offset in _batches(source, request, transcriber, skip=at.read):
                bad = [each for each in batch if isinstance(each, BadRecord)]
                texts = [each for each in batch if isinstance(each, str) and each.strip()]
                chats = [each for each in batch if isinstance(each, Transcript)]
                empty += len(batch) - len(bad) - len(texts) - len(chats)
                warnings.check(texts, source.name)
                for writer, part in zip(writers, _split(texts, request.eval_fraction), strict=True):
                    writer.add(part)
                for writer, some in zip(writers, _split(chats, request.eval_fraction), strict=True):
                    writer.add_conversations(some)
                sizes = [writer.size for writer in writers]
                at = dataclasses.replace(
                    at,
                    sizes=sizes,
                    read=at.read + len(batch),
                    refused=False,
                    skipped=at.skipped.add(bad),
                )
                size = total(at.sizes)
                if size.tokens >= finished + SHARD_TOKENS:
                    finish_shard(at)
                    finished = size.tokens
                on_progress(PrepareProgress(starts[at.input] + offset, starts[-1], **vars(size)))
            if empty:
                log.warning(f"{source.name}: left out {empty:,} of its records, which are empty")
            at = Bookmark.at_start_of(at.input + 1, at.sizes, at.skipped)
    except Refused:
        start = Bookmark.at_start_of(at.input, at.sizes_before_input, at.skipped_before_input)
        finish_shard(dataclasses.replace(start, refused=True))
        raise
    finish_shard(at)
    return at.skipped


def total(sizes: Sequence[Size]) -> Size:
    return Size(sum(size.documents for size in sizes), sum(size.tokens for size in sizes))


def _batches(
    source: Input, request: Request, transcriber: Transcriber | None, skip: int
) -> Iterator[tuple[list[_Entry], int]]:
    """Each with the number of the file's bytes that have been read."""
    with files.reading(source.path), source.path.open("rb") as file:
        for batch in _grouped(_entries(file, source, request, transcriber, skip), request.skip_bad):
            yield batch, source.size if file.closed else file.tell()


def _entries(
    file: io.BufferedReader,
    source: Input,
    request: Request,
    transcriber: Transcriber | None,
    skip: int,
) -> Iterator[_Entry]:
    if transcriber is None:
        texts = read_documents(file, source, request.field, request.unit or "line")
        return itertools.islice(texts, skip, None)
    assert request.field is not None, "--chat sets its own default."
    records = itertools.islice(read_records(file, source, chat_field(request.field)), skip, None)
    return (x if isinstance(x, BadRecord) else transcriber.transcribe(x) for x in records)


def _grouped(entries: Iterable[_Entry], skip_bad: bool) -> Iterator[list[_Entry]]:
    batch: list[_Entry] = []
    characters = 0
    for entry in entries:
        batch.append(entry)
        if not isinstance(entry, BadRecord):
            characters += len(entry if isinstance(entry, str) else entry.text)
        elif not skip_bad:
            raise Refused(f"{entry} To leave out such records, give --skip-bad.")
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_DOCUMENTS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _split(kept: list[_Kept], eval_fraction: float) -> Sequence[list[_Kept]]:
    """By content, so that the copies of a document are never on both sides."""
    if not eval_fraction:
        return [kept]
    parts: tuple[list[_Kept], list[_Kept]] = ([], [])
    for document in kept:
        content = document if isinstance(document, str) else document.identity
        draw = int.from_bytes(hashlib.sha256(content.encode()).digest()[:8], "little")
        parts[draw < eval_fraction * 2**64].append(document)
    return parts
