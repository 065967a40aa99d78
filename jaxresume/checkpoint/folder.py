"""A folder of steps. A step is there whole or not at all, wherever the process dies.

A disk renames a folder into place. A bucket cannot, so there a step is written and deleted where
it stands, while a marker beside it says that it does not count. Markers are heeded on a disk too,
since a run may have been copied out of a bucket at any moment.
"""

import errno
import itertools
import os
import re

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import documents, files, mounts
from jaxresume.storage.files import Path

_LEFTOVER = re.compile(r"\d+\.(saving|deleting)(\.orbax-checkpoint-tmp)?")
_MARKER = ".unfinished"
# What makes a step look whole to stock Orbax, and to a reader who is handed the step alone.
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


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = files.store_for(path)
        self._being_written: int | None = None

    def steps(self) -> list[int]:
        names = files.names(self.path)
        marked = set(files.numbers_in(names, _MARKER))
        return [step for step in files.numbers_in(names) if step not in marked]

    def of(self, step: int) -> Path:
        return self.path / str(step)

    def draft(self, step: int) -> Path:
        """Where Orbax writes. Its own commit is not durable, and lacks the manifest.

        Steps count from 1. The draft of 0 is for trying the storage, and never looks like a step.
        """
        return self.path / f"{step}.saving" if self._store.renames or not step else self.of(step)

    def try_storage(self) -> None:
        """Do what a save and a prune do, so that storage which cannot do it fails at the start."""
        draft = self.draft(0)
        if self._store.renames:
            self._try_folder(draft)
        else:
            files.write(draft, bytes(4096))
            files.remove(draft)
        self._store.warn_of_settings(self.path)

    def _try_folder(self, draft: Path) -> None:
        renamed = self.path / "0.deleting"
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
            is_gcsfuse = number == errno.EMFILE or mounts.is_gcsfuse(self.path)
            raise Refused(
                f"Cannot keep a run in {self.path.parent}: a save renames a folder, and "
                f"{'gcsfuse' if is_gcsfuse else 'this file system'} cannot do that "
                f"({os.strerror(number)}). If it is a mounted bucket, give the run directory as "
                "gs://BUCKET/PATH. Otherwise choose another file system."
            ) from error

    def begin(self, step: int) -> None:
        """Called by the run's owner before any host writes the draft."""
        draft = self.draft(step)
        if self._store.renames:
            files.remove(draft)
            return
        names = files.names(self.path)
        if _marker(draft).name in names:
            _empty(draft)
        elif draft.name in names:
            raise SaveFailed(
                f"Could not save step {step}: {draft} is there already, and this attempt did not "
                "write it. Run the same command again, which checks it or sets it aside."
            )
        else:
            _mark(draft)
            self._store.remove_hidden_folders(draft)  # Orbax would not write into one.
        self._being_written = step

    def commit(self, described: Manifest) -> None:
        draft = self.draft(described.step)
        manifest.write(draft, described)
        if self._store.renames:
            files.sync_below(draft)
            files.move(draft, self.of(described.step))
        else:
            files.remove(_marker(draft))
            self._being_written = None

    def delete(self, step: int) -> None:
        if self._store.renames:
            doomed = self.path / f"{step}.deleting"
            files.move(self.of(step), doomed)
            files.remove(doomed)
        else:
            _mark(self.of(step))
            _discard(self.of(step))

    def set_aside(self, step: int, into: Path) -> Path:
        files.make_folder(into)
        names = files.names(into)
        choices = itertools.chain([str(step)], (f"{step}.{n}" for n in itertools.count(2)))
        target = into / next(n for n in choices if n not in names or n + _MARKER in names)
        if _marker(target).name in names:  # a copy of this same step, cut short
            _discard(target)
        if self._store.renames:
            files.move(self.of(step), target)
            return target
        # The step is not touched until its copy is whole, so no kill can lose it.
        _mark(target)
        with files.writing(target):
            self._store.copy(self.of(step), target, last=_SEALS)
        files.remove(_marker(target))
        self.delete(step)
        return target

    def clear_leftovers(self) -> None:
        """For the lock's holder only: to anyone else, a live save looks like a dead one."""
        names = files.names(self.path)
        for name in filter(_LEFTOVER.fullmatch, names):
            files.remove(self.path / name)
        for step in files.numbers_in(names, _MARKER):
            if step == self._being_written:
                # Other hosts may still be writing to a failed save, so its marker has to stay.
                _empty(self.of(step))
            else:
                _discard(self.of(step))


def is_unfinished(step: Path) -> bool:
    return step.name.isdecimal() and files.read(_marker(step)) is not None


def _marker(step: Path) -> Path:
    return step.parent / f"{step.name}{_MARKER}"


def _mark(step: Path) -> None:
    documents.write(_marker(step), {})


def _empty(step: Path) -> None:
    # Not through a link, whose target is not ours.
    for name in () if os.path.islink(step) or os.path.isfile(step) else _SEALS:
        files.remove(step / name)
    files.remove(step)


def _discard(step: Path) -> None:
    _empty(step)
    files.remove(_marker(step))
