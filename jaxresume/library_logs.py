"""What the libraries underneath log. Their warnings reach the user, but for known noise."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator

from jaxresume.messages import log

# The start of each message that is silenced, and why it tells a user nothing.
_NOISE = {
    "Authentication failed using Compute Engine": "our own error about credentials follows it",
}
_IS_NOISE = re.compile("|".join(map(re.escape, _NOISE)))
_ORBAX = f"{os.sep}orbax{os.sep}checkpoint{os.sep}"


class _PassOn(logging.Handler):
    """Prints a library's warning where our own messages go, on every host, and only once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if _IS_NOISE.match(text) or text in self._said:
            return
        self._said.add(text)
        library = "orbax" if _ORBAX in record.pathname else record.name.partition(".")[0]
        # What fails in a library reaches us as an exception too, so its traceback adds nothing.
        cause = f" ({record.exc_info[1]!r:.300})" if record.exc_info else ""
        level = {"levelno": record.levelno, "levelname": record.levelname}
        named = logging.makeLogRecord({**level, "msg": f"{library}: {text}{cause}"})
        for handler in log.handlers:
            handler.handle(named)


def show_warnings() -> None:
    """For a process of our own. A program that imports jaxresume sets up its logging itself."""
    logging.root.handlers = [_PassOn()]


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Orbax narrates each save in forty lines at the level INFO. At DEBUG they are let through."""
    from absl import logging as absl_logging

    logger = absl_logging.get_absl_logger()

    def matters(record: logging.LogRecord) -> bool:
        if _ORBAX not in record.pathname or logger.isEnabledFor(logging.DEBUG):
            return True
        return record.levelno >= logging.WARNING and not _IS_NOISE.match(record.getMessage())

    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)
