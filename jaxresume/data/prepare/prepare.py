"""Make a token store, go on with an unfinished one, or find that there is nothing to do."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxresume.data.prepare.bad_records import Skipped
from jaxresume.data.prepare.chat_tokenizer import with_chat_format
from jaxresume.data.prepare.fields import DEFAULT_CHAT_FIELD
from jaxresume.data.prepare.inputs import find_inputs
from jaxresume.data.prepare.request import (
    Request,
    difference,
    require_records,
    warn_of_unused_flags,
    with_stored_date,
    with_stored_kinds,
)
from jaxresume.data.prepare.shards import BOOKMARK, Bookmark, PrepareProgress, total, write_shards
from jaxresume.data.prepare.summary import Prepared, summarize
from jaxresume.data.prepare.texts import Unit
from jaxresume.data.prepare.writer import PartWriter, Size
from jaxresume.data.tokens import store
from jaxresume.data.tokens.pretrained import load_begin_of_text, load_tokenizer
from jaxresume.errors import Refused, SaveFailed
from jaxresume.messages import log
from jaxresume.storage import documents, files, lock

_PART_FILES = (store.TOKENS, store.ENDS, store.MASK, store.TOKENIZER, store.CHAT, store.MANIFEST)
_SKIPPED = "skipped.json"
# What a file system or a file manager puts into a new volume or folder, beside hidden files.
_SYSTEM_NAMES = {
    "lost+found",
    "System Volume Information",
    "$RECYCLE.BIN",
    "#recycle",
    "#snapshot",
    "@eaDir",
    "desktop.ini",
    "Thumbs.db",
}


def prepare(
    inputs: Sequence[str],
    out: str,
    *,
    tokenizer: str = "bytes",
    end_of_text: str | None = None,
    add_bos: bool = False,
    field: str | None = None,
    document: Unit | None = None,
    eval_fraction: float = 0.0,
    skip_bad: bool = False,
    chat: bool = False,
    chat_template: str | None = None,
    chat_date: datetime.date | None = None,
    on_progress: Callable[[PrepareProgress], None] = lambda _: None,
) -> Prepared:
    if not 0 <= eval_fraction < 1:
        raise Refused(f"--eval-fraction must be at least 0 and below 1, not {eval_fraction}.")
    if not out or "://" in out:
        raise Refused(f"Cannot write to {out!r}: give a local folder, and copy it when it is done.")
    _require_fitting_flags(chat, add_bos, document, chat_template, chat_date)
    folder = Path(os.path.expanduser(out))
    _require_free(folder)
    loaded = load_tokenizer(tokenizer, end_of_text)
    if chat:
        loaded = with_chat_format(loaded, chat_template, end_of_text, chat_date)
        field = DEFAULT_CHAT_FIELD if field is None else field
    loaded.encode("")  # A tokenizer that does not load is refused before anything is written.
    begin = load_begin_of_text(loaded, required=add_bos)
    found = find_inputs(inputs, folder, field, document)
    request = Request(
        found, loaded, field, document, eval_fraction, begin, add_bos, skip_bad, bool(chat_date)
    )
    if chat:
        require_records(request)
    warn_of_unused_flags(request)
    parts = [folder / store.TRAIN, folder / store.EVAL] if eval_fraction else [folder]

    request = _match_store(request, folder)
    if _is_finished(parts[0]) and not (folder / BOOKMARK).exists():
        log.info(f"{out} is finished already")
    else:
        with _write_errors(folder), _locked(folder):
            request = _match_store(request, folder)
            if not _is_finished(parts[0]):
                _build(request, folder, parts, on_progress)
            for name in (lock.FILE, BOOKMARK):
                files.remove(files.Path(folder / name))
    skipped = _skipped_so_far(folder)
    if skipped.count:
        log.warning(_describe(skipped))
    return summarize(request.tokenizer, parts, skipped)


def _require_fitting_flags(
    chat: bool,
    add_bos: bool,
    document: Unit | None,
    chat_template: str | None,
    chat_date: datetime.date | None,
) -> None:
    if chat and add_bos:
        raise Refused("With --chat, the template decides about the BOS token. Leave out --add-bos.")
    if chat and document:
        raise Refused("With --chat, each record is one conversation. Leave out --document.")
    for flag, value in (("--chat-template", chat_template), ("--chat-date", chat_date)):
        if value is not None and not chat:
            raise Refused(f"{flag} is for conversations. Give --chat too, or leave it out.")


def _build(
    request: Request,
    folder: Path,
    parts: list[Path],
    on_progress: Callable[[PrepareProgress], None],
) -> None:
    at = Bookmark.read_from(folder) or Bookmark([Size()] * len(parts), [Size()] * len(parts))
    if done := total(at.sizes).documents:
        log.info(f"going on after {done:,} documents")
    documents.write(files.Path(folder / store.REQUEST), request.to_document())
    begin = request.begin if request.add_bos else ()
    writers = [
        PartWriter(part, request.tokenizer, begin, size)
        for part, size in zip(parts, at.sizes, strict=True)
    ]
    try:
        skipped = write_shards(request, folder, writers, at, on_progress)
    except Refused as error:
        if (left := Bookmark.read_from(folder)) and total(left.sizes).documents:
            error.add_note("Then run the same command again: the files before that one are done.")
        else:
            _discard(folder, parts)
        raise
    if problem := _lacking([writer.size for writer in writers], request.eval_fraction):
        _discard(folder, parts)
        raise Refused(f"{problem}\nIt {_describe(skipped)}" if skipped.count else problem)
    if skipped.count:
        documents.write(files.Path(folder / _SKIPPED), vars(skipped))
    for writer in reversed(writers):  # The first part says that all are finished.
        writer.finish()


def _lacking(sizes: list[Size], eval_fraction: float) -> str | None:
    if not (count := total(sizes).documents):
        return "There is no text in the input: every file, line or record is empty or left out."
    if all(size.documents for size in sizes):
        return None
    return (
        f"--eval-fraction {eval_fraction} leaves no document for "
        f"{'evaluation' if sizes[0].documents else 'training'}, out of {count:,}. "
        "Give another fraction, or more documents."
    )


def _require_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise Refused(f"{folder} is a file. Give --out a new or empty folder.")
    names = {name for name in files.names(files.Path(folder)) if not name.startswith(".")}
    others = sorted(names - {*_SYSTEM_NAMES, *lock.NAMES, f"{store.REQUEST}.draft"})
    if others and store.REQUEST not in names:
        raise Refused(
            f"{folder} holds other files, such as {others[0]}. Give --out a new or empty folder."
        )


def _match_store(request: Request, folder: Path) -> Request:
    """The request to go on with. It is refused if the store in `folder` was made from another."""
    if (before := store.read_document(folder, store.REQUEST)) is None:
        return request
    try:
        at = Bookmark.read_from(folder)
        settled = at.input if at and at.refused else None
        request = with_stored_kinds(with_stored_date(request, before), before, settled)
        how = difference(before, request, settled)
        if not how and not request.skip_bad and _skipped_so_far(folder).count:
            how = "--skip-bad, which left out records"
    except (KeyError, TypeError, AttributeError) as error:
        raise Refused(
            f"The {store.REQUEST}, {BOOKMARK} or {_SKIPPED} in {folder} is damaged. Delete the "
            "folder, or give another --out."
        ) from error
    if how:
        raise Refused(
            f"{folder} holds a token store made with {how}. Nothing was changed. "
            "Give another --out, or delete the folder."
        )
    return request


def _skipped_so_far(folder: Path) -> Skipped:
    if at := Bookmark.read_from(folder):
        return at.skipped
    return Skipped(**documents.read(files.Path(folder / _SKIPPED)) or {})


def _describe(skipped: Skipped) -> str:
    records = "1 bad record" if skipped.count == 1 else f"{skipped.count:,} bad records"
    return f"skipped {records}. The first is {skipped.first}"


def _is_finished(part: Path) -> bool:
    return bool((store.read_document(part, store.MANIFEST) or {}).get("finished"))


def _discard(folder: Path, parts: list[Path]) -> None:
    """The bookmark goes first and the request last, so a kill here leaves a store just begun."""
    written = [part / name for part in parts for name in _PART_FILES]
    subfolders = [part for part in parts if part != folder]
    for path in (folder / BOOKMARK, *written, *subfolders, folder / store.REQUEST):
        files.remove(files.Path(path))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    place = files.Path(folder.absolute())
    files.make_folder(place, parents=True)
    try:
        held = lock.Lock(place)
    except Refused:
        if holder := lock.holder(place):
            raise Refused(f"{folder} is being prepared by {holder}. Wait for it to end.") from None
        raise
    try:
        held.sign()
        yield
    finally:
        held.release()


@contextlib.contextmanager
def _write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SaveFailed) as error:
        cause = error.__cause__ if isinstance(error, SaveFailed) else error
        raise SaveFailed(
            f"Could not write to {folder}: {getattr(cause, 'strerror', None) or error}. Mend the "
            "cause and run the same command again: it goes on from the last finished shard."
        ) from error
