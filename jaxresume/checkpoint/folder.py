"""A folder of steps. A step is there whole or not at all, wherever the process dies.

`commits` has the two ways to achieve that. Markers count on a disk too, because a run may have been
copied out of a bucket in the middle of a save.
"""

import itertools
import re

from jaxresume.checkpoint import commits, manifest
from jaxresume.checkpoint.commits import MARKER
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.storage import files
from jaxresume.storage.files import Path

# A step is named by its number, and a copy of frozen leaves by its digest.
Name = int | str
DIGEST = re.compile(r"[0-9a-f]{16}")

_LEFTOVER = re.compile(rf"(\d+|{DIGEST.pattern})\.(saving|deleting)(\.orbax-checkpoint-tmp)?")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        renames = files.store_for(path).renames
        self._commits = commits.ByRenaming() if renames else commits.ByMarking()
        self._being_written: Name | None = None

    def steps(self) -> list[int]:
        names = files.names(self.path)
        marked = set(files.numbers_in(names, MARKER))
        return [step for step in files.numbers_in(names) if step not in marked]

    def digests(self) -> list[str]:
        names = files.names(self.path)
        return [name for name in filter(DIGEST.fullmatch, names) if name + MARKER not in names]

    def of(self, step: Name) -> Path:
        return self.path / str(step)

    def draft(self, step: Name) -> Path:
        """The folder that Orbax writes to. Orbax's own commit is not durable and has no manifest.

        Steps count from 1. The draft of 0 is for trying the storage, and never looks like a step.
        """
        return self._commits.draft(self.of(step)) if step else self.path / "0.saving"

    def try_storage(self) -> None:
        """Do what a save and a prune do, so that storage which cannot do it fails at the start."""
        self._commits.try_storage(self.draft(0))
        files.store_for(self.path).warn_of_settings(self.path)

    def begin(self, step: Name) -> None:
        """Called by the run's owner before any host writes the draft."""
        self._commits.begin(self.of(step))
        self._being_written = step

    def commit(self, described: Manifest, digest: str | None = None) -> None:
        """Make the draft a finished checkpoint, named by its step or else by `digest`."""
        name = digest or described.step
        manifest.write(self.draft(name), described)
        self._commits.commit(self.of(name))
        self._being_written = None

    def delete(self, step: Name) -> None:
        self._commits.delete(self.of(step))

    def set_aside(self, step: Name, into: Path) -> Path:
        files.make_folder(into)
        names = files.names(into)
        choices = itertools.chain([str(step)], (f"{step}.{n}" for n in itertools.count(2)))
        target = into / next(n for n in choices if n not in names or n + MARKER in names)
        if target.name + MARKER in names:  # a copy of this same step, cut short
            commits.discard(target)
        self._commits.move(self.of(step), target)
        return target

    def clear_leftovers(self) -> None:
        """Delete unfinished steps. Only the lock's holder knows that no save is in progress."""
        names = files.names(self.path)
        for name in filter(_LEFTOVER.fullmatch, names):
            files.remove(self.path / name)
        marked = [name.removesuffix(MARKER) for name in names if name.endswith(MARKER)]
        for step in {*map(str, files.numbers_in(marked)), *filter(DIGEST.fullmatch, marked)}:
            if step == str(self._being_written):
                # Other hosts may still be writing to a failed save, so its marker has to stay.
                commits.empty(self.of(step))
            else:
                commits.discard(self.of(step))


def is_unfinished(step: Path) -> bool:
    may_be_marked = step.name.isdecimal() or DIGEST.fullmatch(step.name)
    return bool(may_be_marked) and files.read(commits.marker(step)) is not None
