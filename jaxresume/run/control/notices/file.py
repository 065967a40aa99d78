"""A notice that is a file, which a scheduler's hook or a shutdown script makes."""

import contextlib
import os
import stat
import time
from collections.abc import Callable

from jaxresume.run.control.notices.source import NoAnswer

# No spot machine lives longer than this after its notice, so an older file is left over.
_FRESH_SECONDS = 120


class NoticeFile:
    poll_seconds = 0.1

    def __init__(self, path: str, run_last_seen: Callable[[], float]) -> None:
        """`run_last_seen` gives the time of the last thing that an earlier attempt wrote."""
        self.path = os.path.abspath(os.path.expanduser(path))
        self._left_over: tuple[int, int] | None = None
        with contextlib.suppress(NoAnswer):  # The listener gets the same error, and warns.
            if (found := self._version()) is not None:
                written = found[1] / 1e9
                if abs(time.time() - written) > _FRESH_SECONDS or written <= run_last_seen():
                    self._left_over = found

    @property
    def is_left_over(self) -> bool:
        """Whether the file was there from the start, and was meant for an earlier attempt."""
        return self._left_over is not None

    def look(self) -> str | None:
        found = self._version()
        if found is None:
            self._left_over = None
        return None if found == self._left_over else f"{self.path} has appeared"

    def _version(self) -> tuple[int, int] | None:
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise NoAnswer(f"{self.path} cannot be checked ({error.strerror})") from error
        if stat.S_ISDIR(found.st_mode):  # Its time changes with every file that is made in it.
            raise NoAnswer(f"{self.path} is a folder, not a file")
        return found.st_ino, found.st_mtime_ns
