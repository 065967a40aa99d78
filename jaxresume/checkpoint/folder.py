"""A folder of steps. A step is there whole or not at all, wherever the process dies."""

import itertools
import re

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.storage import files
from jaxresume.storage.files import Path

_LEFTOVER = re.compile(r"\d+\.(saving|deleting)(\.orbax-checkpoint-tmp)?")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> list[int]:
        return files.numbered(self.path)

    def of(self, step: int) -> Path:
        return self.path / str(step)

    def draft(self, step: int) -> Path:
        """Where Orbax writes. Its own commit is not durable, and lacks the manifest."""
        return self.path / f"{step}.saving"

    def begin(self, step: int) -> None:
        """Called by the run's owner before any host writes the draft."""
        files.remove(self.draft(step))

    def commit(self, described: Manifest) -> None:
        draft = self.draft(described.step)
        manifest.write(draft, described)
        files.sync_below(draft)
        files.move(draft, self.of(described.step))

    def delete(self, step: int) -> None:
        doomed = self.path / f"{step}.deleting"
        files.move(self.of(step), doomed)
        files.remove(doomed)

    def set_aside(self, step: int, into: Path) -> Path:
        files.make_folder(into)
        taken = files.names(into)
        choices = itertools.chain([str(step)], (f"{step}.{n}" for n in itertools.count(2)))
        target = into / next(name for name in choices if name not in taken)
        files.move(self.of(step), target)
        return target

    def clear_leftovers(self) -> None:
        """For the lock's holder only: to anyone else, a live save looks like a dead one."""
        for name in files.names(self.path):
            if _LEFTOVER.fullmatch(name):
                files.remove(self.path / name)
