"""Write one part of a store as a series of segments, from memory and with no local disk."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from jaxresume import background
from jaxresume.data.prepare.bookmark import BOOKMARK, Bookmark
from jaxresume.data.prepare.encoder import Encoded
from jaxresume.data.prepare.shared_files import SharedFiles
from jaxresume.data.tokens import manifest, parts
from jaxresume.storage import documents, files, lock
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path


class PartWriter:
    """Continues after the last save whose inputs are unchanged. `at` is that save's bookmark.

    Args:
        work: The part's own folder, which is locked.
        inputs: The part's inputs, as `shared` describes them.
        allow_edit: Called with the index in `inputs` of an input that is refused.
    """

    most_unsaved_tokens = 2**25

    def __init__(
        self,
        shared: SharedFiles,
        part: int,
        work: Path,
        held: lock.Lock,
        inputs: Sequence[Document],
        allow_edit: Callable[[int], None],
    ) -> None:
        self._shared, self._part, self._inputs = shared, part, inputs
        self._bookmark, self._held, self._allow_edit = work / BOOKMARK, held, allow_edit
        self._unsaved: list[list[Encoded]] = [[] for _ in shared.splits]
        self._saving: Future[object] | None = None
        self._saves = self._earlier_saves()
        while self._saves and not self._has_same_inputs(self._saves[-1]):
            self._saves.pop()
        self.at = Bookmark.at_start(len(shared.splits))
        if self._saves:
            self.at = Bookmark.from_document(self._saves[-1]["at"])

    def add(self, splits: Sequence[Encoded | None]) -> None:
        for unsaved, encoded in zip(self._unsaved, splits, strict=True):
            if encoded:
                self._shared.store()
                unsaved.append(encoded)

    def save(self, at: Bookmark) -> None:
        """Start a save in the background, so that the workers stay busy during the upload."""
        self.wait()
        splits, self._unsaved = self._unsaved, [[] for _ in self._unsaved]
        if any(splits):
            self._saving = background.start("save", lambda: self._save(splits, at))

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error if it failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def note_refusal(self, at: Bookmark) -> None:
        self.wait()
        self._allow_edit(at.input)

    def finish(self, at: Bookmark) -> None:
        self.wait()
        shared = self._shared
        shared.store()
        # The training split comes last, as in a store that is not in parts.
        for number, split in reversed(list(enumerate(shared.splits))):
            segments = self._segments(number)
            self._remove_all_but(split, segments)
            fields = {
                "part": self._part,
                "store": shared.manifests[number]["digest"],
                "inputs": parts.digest(self._inputs),
                "skipped": vars(at.skipped),
                "segments": segments,
            }
            self._write(split / parts.manifest_name(self._part), _to_bytes(fields))

    def _save(self, splits: list[list[Encoded]], at: Bookmark) -> None:
        segments = [self._write_segment(x, own) if own else None for x, own in enumerate(splits)]
        self._saves.append({"at": at.to_document(), "inputs": self._read_by(at), "sides": segments})
        store = self._shared.manifests[0]["digest"]
        self._write(self._bookmark, _to_bytes({"store": store, "saves": self._saves}))

    def _write_segment(self, split: int, batches: list[Encoded]) -> Document:
        folder, number = self._shared.splits[split], len(self._segments(split))
        whole = Encoded.join(batches)
        batches.clear()
        files.make_folder(folder / parts.folder_name(self._part))
        described = {}
        for name, array in whole.as_stored(0).items():
            content = array.tobytes()
            self._write(folder / parts.segment_name(self._part, number, name), content)
            described[name] = parts.describe(content)
        return {
            "documents": len(whole.lengths),
            "tokens": len(whole.tokens),
            "counted_tokens": 0 if whole.mask is None else int(np.count_nonzero(whole.mask)),
            "files": described,
        }

    def _segments(self, split: int) -> list[Document]:
        return [segment for save in self._saves if (segment := save["sides"][split])]

    def _write(self, path: Path, content: bytes) -> None:
        self._held.check()
        files.write(path, content)

    def _remove_all_but(self, split: Path, segments: Sequence[Document]) -> None:
        """Delete the part's files that belong to none of `segments`."""
        # A kill may have left a draft, and an edited input may need fewer segments than before.
        own = parts.folder_name(self._part)
        kept = {
            parts.segment_name(self._part, number, name)
            for number, segment in enumerate(segments)
            for name in segment["files"]
        }
        for name in {f"{own}/{name}" for name in files.names(split / own)} - kept:
            self._held.check()
            files.remove(split / name)

    def _earlier_saves(self) -> list[Document]:
        found = documents.read(self._bookmark, newest=manifest.PARTS_FORMAT)
        if found is not None and not parts.is_sealed(found):
            raise documents.Malformed(f"{self._bookmark} is damaged. Delete it, and run again.")
        is_ours = found is not None and found["store"] == self._shared.manifests[0]["digest"]
        saves: list[Document] = found["saves"] if found and is_ours else []
        return saves[: self._count_with_files(saves)]

    def _count_with_files(self, saves: Sequence[Document]) -> int:
        """How many of the saves, from the first on, still have all their files."""
        count, own = len(saves), parts.folder_name(self._part)
        for split, folder in enumerate(self._shared.splits if saves else ()):
            sizes = {f"{own}/{name}": size for name, size in files.sizes(folder / own).items()}
            written = [(at, x) for at, save in enumerate(saves) if (x := save["sides"][split])]
            for number, (at, segment) in enumerate(written):
                for name, file in segment["files"].items():
                    if sizes.get(parts.segment_name(self._part, number, name)) != file["bytes"]:
                        count = min(count, at)
        return count

    def _read_by(self, at: Bookmark) -> str:
        return parts.digest(self._inputs[: at.input + bool(at.read)])

    def _has_same_inputs(self, save: Document) -> bool:
        return bool(save["inputs"] == self._read_by(Bookmark.from_document(save["at"])))


def _to_bytes(fields: Document) -> bytes:
    return documents.to_bytes(parts.sealed(fields))
