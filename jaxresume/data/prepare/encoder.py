"""What a worker does: from pieces of the input to tokens. The result is the same in any process."""

import hashlib
import itertools
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.prepare import transcripts
from jaxresume.data.prepare.bad_records import NONE_SKIPPED, BadRecord, Skipped
from jaxresume.data.prepare.conversations import ChatRecord
from jaxresume.data.prepare.cutting import PIECE_CHARACTERS, Selection
from jaxresume.data.prepare.pieces import Entry
from jaxresume.data.prepare.request import Request
from jaxresume.data.prepare.special_tokens import SpecialTokenWarnings
from jaxresume.data.prepare.transcripts import Transcriber, Transcript
from jaxresume.data.tokens.manifest import END_DTYPE, ENDS, MASK, TOKENS
from jaxresume.errors import Error, Refused

_BATCH_DOCUMENTS = 4096

_Document = str | Transcript | BadRecord
_Kept = TypeVar("_Kept", str, Transcript)
# An input's number, with a piece of it. None stands for its end.
Job = list[tuple[int, Selection | None]]


@dataclass(frozen=True)
class Encoded:
    """The tokens of some documents joined, the length of each, and for conversations the mask."""

    tokens: np.ndarray
    lengths: NDArray[np.int64]
    mask: NDArray[np.bool_] | None = None

    @classmethod
    def join(cls, some: Sequence["Encoded"]) -> "Encoded":
        masks = [each.mask for each in some if each.mask is not None]
        return cls(
            np.concatenate([each.tokens for each in some]),
            np.concatenate([each.lengths for each in some]),
            np.concatenate(masks) if masks else None,
        )

    def as_stored(self, tokens_before: int) -> dict[str, np.ndarray]:
        """What to add to each of a store's files."""
        ends = (tokens_before + np.cumsum(self.lengths)).astype(END_DTYPE)
        arrays = {TOKENS: self.tokens, ENDS: ends}
        return arrays if self.mask is None else {**arrays, MASK: self.mask}


@dataclass(frozen=True)
class EncodedBatch:
    """The tokens of successive entries of one input."""

    entries: int
    splits: Sequence[Encoded | None]  # training, and with --eval-fraction also evaluation
    bytes_read: int
    empty: int = 0
    skipped: Skipped = NONE_SKIPPED
    warnings: dict[str, str | None] = field(default_factory=dict)  # by subject


class Encoder:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._warnings: dict[str, str | None] = {}
        self._special_tokens = SpecialTokenWarnings(request, self._warnings)
        chat = request.tokenizer.chat
        self._transcriber = Transcriber(chat, self._warnings) if chat else None

    def __call__(self, job: Job) -> list[EncodedBatch | Error | None]:
        """The job's results in order. None marks the end of an input, and an error comes last."""
        results: list[EncodedBatch | Error | None] = []
        for number, selection in job:
            if selection is None:
                results.append(None)
                continue
            try:
                results.extend(self._batches(selection, self._request.inputs[number].name))
            except Error as error:
                return [*results, error]
            except Exception:
                failure = f"{selection.piece.where} or soon after: tokenizing failed there."
                return [*results, Error(f"{failure}\n{traceback.format_exc().rstrip()}")]
        return results

    def _batches(self, selection: Selection, name: str) -> Iterator[EncodedBatch]:
        request, piece = self._request, selection.piece
        entries = itertools.islice(piece.entries(request.reader), selection.start, selection.stop)
        for group in _grouped(map(self._transcribed, entries), request.skip_bad):
            bad = [each for each in group if isinstance(each, BadRecord)]
            texts = [each for each in group if isinstance(each, str) and each.strip()]
            chats = [each for each in group if isinstance(each, Transcript)]
            try:
                self._special_tokens.check(texts, name)
                splits = self._conversations(chats) if chats else self._texts(texts)
            except Refused as error:
                raise Refused(f"{piece.where} or soon after: {error}") from error
            empty = len(group) - len(bad) - len(texts) - len(chats)
            skipped = Skipped(len(bad), str(bad[0])) if bad else NONE_SKIPPED
            yield EncodedBatch(
                len(group), splits, selection.bytes_read, empty, skipped, {**self._warnings}
            )
            self._warnings.clear()

    def _transcribed(self, entry: Entry) -> _Document:
        if not isinstance(entry, ChatRecord):
            return entry
        assert self._transcriber, "Only --chat reads conversations."
        return self._transcriber.transcribe(entry)

    def _texts(self, texts: list[str]) -> list[Encoded | None]:
        request = self._request
        begin = request.begin if request.add_bos else ()
        return [
            Encoded(*request.tokenizer.encode_documents(split, begin)) if split else None
            for split in _split(texts, request.eval_fraction)
        ]

    def _conversations(self, chats: list[Transcript]) -> list[Encoded | None]:
        return [
            Encoded(*transcripts.encode(self._request.tokenizer, split)) if split else None
            for split in _split(chats, self._request.eval_fraction)
        ]


def _grouped(documents: Iterable[_Document], skip_bad: bool) -> Iterator[list[_Document]]:
    group: list[_Document] = []
    characters = 0
    for document in documents:
        group.append(document)
        if not isinstance(document, BadRecord):
            characters += len(document if isinstance(document, str) else document.text)
        elif not skip_bad:
            raise Refused(f"{document} To leave out such records, give --skip-bad.")
        if characters >= PIECE_CHARACTERS or len(group) == _BATCH_DOCUMENTS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _split(kept: list[_Kept], eval_fraction: float) -> Sequence[list[_Kept]]:
    """The documents of each split. Content decides, so that copies are never in both."""
    if not eval_fraction:
        return [kept]
    splits: tuple[list[_Kept], list[_Kept]] = ([], [])
    for document in kept:
        content = document if isinstance(document, str) else document.identity
        draw = int.from_bytes(hashlib.sha256(content.encode()).digest()[:8], "little")
        splits[draw < eval_fraction * 2**64].append(document)
    return splits
