"""Tokenize the inputs in worker processes, and hand the tokens to a writer in their order."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from jaxresume.data.prepare import cutting, shares
from jaxresume.data.prepare.bookmark import Bookmark
from jaxresume.data.prepare.encoder import Encoded, EncodedBatch, Encoder, Job
from jaxresume.data.prepare.inputs import Input
from jaxresume.data.prepare.request import Request
from jaxresume.data.prepare.workers import in_workers
from jaxresume.errors import Error, Refused
from jaxresume.messages import log
from jaxresume.storage import files
from jaxresume.storage.streams import several_at_once

# The least number of tokens between two saves.
SAVE_TOKENS = 2**22
_PIECES_IN_A_JOB = 512
_FETCHED_AHEAD_BYTES = 2**22


@dataclass(frozen=True)
class PrepareProgress:
    bytes_read: int
    bytes_in_all: int
    documents: int
    tokens: int


class StoreWriter(Protocol):
    most_unsaved_tokens: int  # The save interval grows from `SAVE_TOKENS` up to this.

    def add(self, splits: Sequence[Encoded | None]) -> None: ...

    def save(self, at: Bookmark) -> None:
        """Make all that was added durable, and then the bookmark."""

    def note_refusal(self, at: Bookmark) -> None:
        """Record that the input at `at` was refused, so that it may be edited before a rerun."""


def tokenize(
    request: Request,
    at: Bookmark,
    writer: StoreWriter,
    workers: int,
    on_progress: Callable[[PrepareProgress], None],
) -> Bookmark:
    """Tokenize from `at` to the end, and return the last bookmark that was saved."""
    if at.total.documents:
        log.info(f"going on after {at.total.documents:,} documents")
    starts = [0, *itertools.accumulate(len(source.share) for source in request.inputs)]
    saved, empty = at.total.tokens, 0
    warned: set[str] = set()
    results = in_workers(Encoder(request), _jobs(request, at), workers, _where)
    try:
        with contextlib.closing(results):
            for batch in itertools.chain.from_iterable(results):
                source = request.inputs[at.input]
                if isinstance(batch, Error):
                    raise batch
                if batch is None:
                    if empty:
                        log.warning(
                            f"{source.name}: left out {empty:,} of its records, which are empty"
                        )
                    at, empty = at.after_input(), 0
                else:
                    _warn_once(batch, warned)
                    writer.add(batch.splits)
                    at, empty = _after(batch, at, source), empty + batch.empty
                size = at.total
                if size.tokens - saved >= max(SAVE_TOKENS, min(saved, writer.most_unsaved_tokens)):
                    writer.save(at)
                    saved = size.tokens
                read = starts[at.input] + (batch.bytes_read if batch else 0)
                on_progress(PrepareProgress(read, starts[-1], size.documents, size.tokens))
    except Error as error:
        if at.input < len(request.inputs):
            error.args = (shares.with_true_line(str(error), request.inputs[at.input]),)
            if isinstance(error, Refused):
                writer.note_refusal(at)
        raise
    writer.save(at)
    return at


def _after(batch: EncodedBatch, at: Bookmark, source: Input) -> Bookmark:
    if batch.skipped.first and not at.skipped.count:
        first = shares.with_true_line(batch.skipped.first, source)
        batch = replace(batch, skipped=replace(batch.skipped, first=first))
    return at.after(batch)


def _warn_once(batch: EncodedBatch, warned: set[str]) -> None:
    for subject, warning in batch.warnings.items():
        if warning and subject not in warned:
            log.warning(warning)
        warned.add(subject)


def _jobs(request: Request, at: Bookmark) -> Iterator[Job]:
    """A job holds one piece of a large file, or many small files."""
    job: Job = []
    size = 0
    try:
        for number, source in enumerate(_fetched_ahead(request.inputs[at.input :]), at.input):
            selections = cutting.cut(source, request, at.read if number == at.input else 0)
            for selection in itertools.chain(selections, [None]):
                if size >= cutting.PIECE_CHARACTERS or len(job) >= _PIECES_IN_A_JOB:
                    yield job
                    job, size = [], 0
                job.append((number, selection))
                size += selection.piece.size if selection else 0
            source.content.forget_start()
    except Error:
        yield job  # The inputs before the bad one are still done.
        raise
    yield job


def _fetched_ahead(inputs: Sequence[Input]) -> Iterator[Input]:
    """The inputs, with the first bytes of the next few objects fetched in the background."""

    def fetch(source: Input) -> Input:
        if source.is_whole and source.kind != "parquet":
            with files.reading(source.file.path):
                source.content.keep_start(_FETCHED_AHEAD_BYTES)
        return source

    if any(source.content.makes_requests for source in inputs):
        return several_at_once(fetch, inputs)
    return iter(inputs)


def _where(job: Job) -> str:
    return next((each.piece.where for _, each in job if each), "The end of a file")
