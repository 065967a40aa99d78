"""Two ways to create and delete a step atomically, so that a kill never leaves half of one.

On a disk, a finished folder is renamed into place. A bucket cannot rename, so there a step is
written and deleted under its final name, while a marker file beside it says that it is unfinished.
"""

import errno
import os

from jaxresume.checkpoint import manifest
from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import documents, files, mounts
from jaxresume.storage.files import Path

MARKER = ".unfinished"
# These files make a step look complete to stock Orbax, and to a reader that ignores the marker.
_SEALS = ("commit_success.txt", manifest.NAME)
# How file systems say that they do not rename folders. The first is gcsfuse's.
_CANNOT_RENAME = (
    errno.EMFILE,
    errno.ENOSYS,
    errno.EOPNOTSUPP,
    errno.EXDEV,
    errno.EPERM,
    errno.EINVAL,
)


class ByRenaming:
    """Each method takes the path that the finished step has."""

    def draft(self, step: Path) -> Path:
        return step.parent / f"{step.name}.saving"

    def try_storage(self, draft: Path) -> None:
        renamed = draft.parent / "0.deleting"
        try:
            files.make_folder(draft / "state", parents=True)
            files.write(draft / "state" / "trial", bytes(4096))
            files.sync_below(draft)
            self._try_renaming(draft, renamed)
        finally:
            files.remove(draft)
        files.remove(renamed)

    def _try_renaming(self, draft: Path, renamed: Path) -> None:
        try:
            files.move(draft, renamed)
        except SaveFailed as error:
            number = getattr(error.__cause__, "errno", None)
            if number not in _CANNOT_RENAME:
                raise
            is_gcsfuse = number == errno.EMFILE or mounts.is_gcsfuse(draft.parent)
            raise Refused(
                f"Cannot keep a run in {draft.parent.parent}: a save renames a folder, and "
                f"{'gcsfuse' if is_gcsfuse else 'this file system'} cannot do that "
                f"({os.strerror(number)}). If it is a mounted bucket, give the run directory as "
                "gs://BUCKET/PATH or s3://BUCKET/PATH. Otherwise choose another file system."
            ) from error

    def begin(self, step: Path) -> None:
        files.remove(self.draft(step))

    def commit(self, step: Path) -> None:
        files.sync_below(self.draft(step))
        files.move(self.draft(step), step)

    def delete(self, step: Path) -> None:
        renamed = step.parent / f"{step.name}.deleting"
        files.move(step, renamed)
        files.remove(renamed)

    def move(self, step: Path, target: Path) -> None:
        files.move(step, target)


class ByMarking:
    """The same methods as `ByRenaming`."""

    def draft(self, step: Path) -> Path:
        return step

    def try_storage(self, draft: Path) -> None:
        files.write(draft, bytes(4096))
        files.remove(draft)

    def begin(self, step: Path) -> None:
        names = files.names(step.parent)
        if marker(step).name in names:
            empty(step)
        elif step.name in names:
            raise SaveFailed(
                f"Could not save step {step.name}: {step} is there already, and this attempt did "
                "not write it. Run the same command again. It will resume from that checkpoint, "
                "or set it aside."
            )
        else:
            _mark(step)
            files.store_for(step).remove_hidden_folders(step)  # Orbax would not write into one.

    def commit(self, step: Path) -> None:
        files.remove(marker(step))

    def delete(self, step: Path) -> None:
        _mark(step)
        discard(step)

    def move(self, step: Path, target: Path) -> None:
        # The step is not touched until its copy is whole, so no kill can lose it.
        _mark(target)
        with files.writing(target):
            files.store_for(step).copy(step, target, last=_SEALS)
        files.remove(marker(target))
        self.delete(step)


def marker(step: Path) -> Path:
    return step.parent / f"{step.name}{MARKER}"


def _mark(step: Path) -> None:
    documents.write(marker(step), {})


def empty(step: Path) -> None:
    """Delete a step, beginning with the files that make it look complete. Its marker stays."""
    # The target of a link does not belong to the run, so nothing is deleted through one.
    for name in () if os.path.islink(step) or os.path.isfile(step) else _SEALS:
        files.remove(step / name)
    files.remove(step)


def discard(step: Path) -> None:
    empty(step)
    files.remove(marker(step))
