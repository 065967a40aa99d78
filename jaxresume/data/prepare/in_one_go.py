"""Make a whole store on a disk, continue an unfinished one, or find that it is finished."""

import dataclasses
import pathlib
from collections.abc import Callable, Sequence

from jaxresume.data.prepare import folder, summary
from jaxresume.data.prepare.bad_records import Skipped
from jaxresume.data.prepare.bookmark import BOOKMARK, Bookmark
from jaxresume.data.prepare.inputs import Named, examine
from jaxresume.data.prepare.request import (
    Request,
    check_inputs,
    difference,
    with_stored_date,
    with_stored_kinds,
)
from jaxresume.data.prepare.summary import Prepared
from jaxresume.data.prepare.tokenizing import PrepareProgress, tokenize
from jaxresume.data.prepare.writer import GrowingWriter
from jaxresume.data.tokens import manifest
from jaxresume.data.tokens.manifest import CHAT, ENDS, MANIFEST, MASK, REQUEST, TOKENIZER, TOKENS
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import documents, files, lock
from jaxresume.storage.files import Path

_SKIPPED = "skipped.json"


def make_store(
    request: Request,
    listed: Sequence[Named],
    out: Path,
    workers: int,
    on_progress: Callable[[PrepareProgress], None],
) -> Prepared:
    _stored_request(out)  # A store of parts is refused before all the input is read.
    found = examine(listed, request.field, request.unit, checksums=True, workers=workers)
    request = dataclasses.replace(request, inputs=list(found))
    check_inputs(request)
    splits = folder.splits(out, request.eval_fraction)
    request = _match_store(request, out)
    if _is_finished(splits[0]) and not files.exists(out / BOOKMARK):
        log.info(f"{out} is finished already")
    else:
        with folder.write_errors(out), folder.locked(files.resolve(out), str(out)):
            request = _match_store(request, out)
            if not _is_finished(splits[0]):
                _build(request, out, splits, workers, on_progress)
            for name in (lock.FILE, BOOKMARK):
                files.remove(out / name)
    return summary.of_store(request.tokenizer, splits, _skipped_so_far(out))


def _build(
    request: Request,
    out: Path,
    splits: list[Path],
    workers: int,
    on_progress: Callable[[PrepareProgress], None],
) -> None:
    at = _bookmark(out) or Bookmark.at_start(len(splits))
    documents.write(out / REQUEST, request.to_document())
    folders = [pathlib.Path(split) for split in splits]
    writer = GrowingWriter(pathlib.Path(out), folders, request.tokenizer, at)
    try:
        at = tokenize(request, at, writer, workers, on_progress)
    except Refused as error:
        if (left := _bookmark(out)) and left.total.documents:
            error.add_note("Then run the same command again: the files before that one are done.")
        else:
            _discard(out, splits)
        raise
    if problem := at.lacking(request.eval_fraction):
        _discard(out, splits)
        raise Refused(problem)
    if at.skipped.count:
        documents.write(out / _SKIPPED, vars(at.skipped))
    writer.finish()


def _stored_request(out: Path) -> documents.Document | None:
    before = manifest.read_document(out, REQUEST)
    if before and before.get("format") == manifest.PARTS_FORMAT:
        raise folder.made_otherwise(out, f"--shard I/{before.get('parts')}")
    return before


def _match_store(request: Request, out: Path) -> Request:
    """The request, adapted to the store in `out`. Refused if another request made that store."""
    if (before := _stored_request(out)) is None:
        return request
    try:
        at = _bookmark(out)
        settled = at.input if at and at.refused else None
        request = with_stored_kinds(with_stored_date(request, before), before, settled)
        how = difference(before, request, settled)
        if not how and not request.skip_bad and _skipped_so_far(out).count:
            how = "--skip-bad, which left out records"
    except (KeyError, TypeError, AttributeError) as error:
        raise Refused(
            f"The {REQUEST}, {BOOKMARK} or {_SKIPPED} in {out} is damaged. Delete the "
            "folder, or give another --out."
        ) from error
    if how:
        raise folder.made_otherwise(out, how)
    return request


def _bookmark(out: Path) -> Bookmark | None:
    found = documents.read(out / BOOKMARK)
    return None if found is None else Bookmark.from_document(found)


def _skipped_so_far(out: Path) -> Skipped:
    if at := _bookmark(out):
        return at.skipped
    return Skipped(**documents.read(out / _SKIPPED) or {})


def _is_finished(split: Path) -> bool:
    return bool((manifest.read_document(split, MANIFEST) or {}).get("finished"))


def _discard(out: Path, splits: list[Path]) -> None:
    """Delete the files of an unfinished store."""
    # The bookmark is first and the request last, so a kill here leaves a store that has just begun.
    names = (TOKENS, ENDS, MASK, TOKENIZER, CHAT, MANIFEST)
    written = [split / name for split in splits for name in names]
    subfolders = [split for split in splits if split != out]
    for path in (out / BOOKMARK, *written, *subfolders, out / REQUEST):
        files.remove(path)
