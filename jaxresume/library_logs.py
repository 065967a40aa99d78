"""Show the warnings of Orbax and the other libraries to the user, except for known noise."""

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
        # The traceback is left out, because a library's failure also reaches us as an exception.
        cause = f" ({record.exc_info[1]!r:.300})" if record.exc_info else ""
        level = {"levelno": record.levelno, "levelname": record.levelname}
        named = logging.makeLogRecord({**level, "msg": f"{library}: {text}{cause}"})
        for handler in log.handlers:
            handler.handle(named)


def show_warnings() -> None:
    """Send the libraries' warnings to jaxresume's log. Only for processes that jaxresume owns.

    A program that imports jaxresume sets up its logging itself.
    """
    logging.root.handlers = [_PassOn()]


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Hide Orbax's INFO messages, about forty for each save, unless the log level is DEBUG."""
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
