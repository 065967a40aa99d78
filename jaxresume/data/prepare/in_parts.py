"""Make one part of a store, continue it, or find that it is finished.

Parts share nothing but a few small files, which are the same whoever writes them. A store that is
made in a bucket without --shard has one part.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jaxresume.data.prepare import folder, summary
from jaxresume.data.prepare.bad_records import Skipped
from jaxresume.data.prepare.bookmark import BOOKMARK
from jaxresume.data.prepare.inputs import Input, Named, examine
from jaxresume.data.prepare.part_writer import PartWriter
from jaxresume.data.prepare.request import Request, check_inputs
from jaxresume.data.prepare.shared_files import SharedFiles
from jaxresume.data.prepare.shares import Shard, share_of
from jaxresume.data.prepare.summary import Prepared
from jaxresume.data.prepare.tokenizing import PrepareProgress, tokenize
from jaxresume.data.tokens import manifest, parts
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import files, lock
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

_WITH_SKIP_BAD = "--skip-bad, which left out records"


def make_part(
    request: Request,
    listed: Sequence[Named],
    out: Path,
    shard: Shard,
    workers: int,
    on_progress: Callable[[PrepareProgress], None],
) -> Prepared:
    shared = SharedFiles(request, listed, out, shard.count)
    part = _Part(shared, share_of(shard, listed, shared.sizes), out, shard)
    if part.finished():
        log.info(f"{part.name} is finished already")
    if not part.finished() or files.exists(part.work):
        with folder.write_errors(out):
            with folder.locked(part.work, part.name) as held:
                if not part.finished():
                    part.build(held, workers, on_progress)
            files.remove(part.work)
    return summary.of_part(shared.request.tokenizer, shared.splits, shard, part.finished())


class _Part:
    def __init__(
        self, shared: SharedFiles, own: Mapping[int, Named], out: Path, shard: Shard
    ) -> None:
        self._shared, self._own, self._out, self._shard = shared, own, out, shard
        self._described = [shared.inputs[number] for number in own]
        self.name = f"part {shard.number} of {out}" if shard.count > 1 else str(out)
        self.work = files.resolve(out) / f"{folder.UNFINISHED}{shard.number:05}"

    def finished(self) -> list[Document]:
        """The part's manifest in each split, or an empty list if any is missing."""
        shared, name = self._shared, parts.manifest_name(self._shard.number)
        found = [x for split in shared.splits if (x := manifest.read_document(split, name))]
        if len(found) < len(shared.splits):
            return []
        for split, part, store in zip(shared.splits, found, shared.manifests, strict=True):
            expected = (self._shard.number, store["digest"], parts.digest(self._described))
            if (
                not parts.is_sealed(part)
                or (part["part"], part["store"], part["inputs"]) != expected
            ):
                raise Refused(
                    f"{split / name} is damaged, or was made from other inputs or with other "
                    "flags. To make that part again, delete this file."
                )
        self._require_skip_bad(Skipped(**found[0]["skipped"]))
        return found

    def build(
        self, held: lock.Lock, workers: int, on_progress: Callable[[PrepareProgress], None]
    ) -> None:
        shared, number = self._shared, self._shard.number
        writer = PartWriter(shared, number, self.work, held, self._described, self._allow_edit)
        self._require_skip_bad(writer.at.skipped)
        request = dataclasses.replace(shared.request, inputs=self._examined(workers))
        check_inputs(request)
        try:
            at = tokenize(request, writer.at, writer, workers, on_progress)
        finally:
            writer.wait()  # Nothing may be written after the lock is released.
        if self._shard.count == 1 and (problem := at.lacking(request.eval_fraction)):
            self._discard()
            raise Refused(problem)
        writer.finish(at)

    def _examined(self, workers: int) -> list[Input]:
        request, inputs = self._shared.request, list[Input]()
        own = list(self._own.values())
        try:
            for found in examine(
                own, request.field, request.unit, checksums=False, workers=workers
            ):
                inputs.append(found)
        except Refused:
            self._allow_edit(len(inputs))
            raise
        return inputs

    def _allow_edit(self, place: int) -> None:
        """Let the user edit this refused input before the next run."""
        number, named = list(self._own.items())[place]
        if named.is_whole:  # In a file that two parts share, an edit would move their boundary.
            self._shared.allow_edit(number)

    def _require_skip_bad(self, skipped: Skipped) -> None:
        if skipped.count and not self._shared.request.skip_bad:
            raise folder.made_otherwise(self._out, _WITH_SKIP_BAD)

    def _discard(self) -> None:
        """Delete the files of an unfinished store that has one part."""
        # The request is last, so a kill here leaves a store that has just begun.
        names = (parts.folder_name(0), manifest.MANIFEST, manifest.TOKENIZER, manifest.CHAT)
        splits = self._shared.splits
        written = [split / name for split in splits for name in names]
        subfolders = [split for split in splits if split != self._out]
        for path in (self.work / BOOKMARK, *written, *subfolders, self._out / manifest.REQUEST):
            files.remove(path)
