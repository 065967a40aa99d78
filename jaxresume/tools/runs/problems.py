"""Collect the warnings and errors from reading one run, so that the others can still be shown."""

import contextlib
import contextvars
import logging
from collections.abc import Iterable, Iterator

from jaxresume.errors import Error
from jaxresume.messages import log

_collecting: contextvars.ContextVar[list[str]] = contextvars.ContextVar("problems")


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Gives a list, which gets this thread's warnings and the error that ends the block.

    The readers of a run report damage as a warning, and go on without what is damaged.
    """
    found: list[str] = []
    log.addFilter(_collect)
    token = _collecting.set(found)
    try:
        yield found
    except Error as error:
        found.append(str(error))
    except Exception as error:  # Valid JSON may still hold values of the wrong kind.
        found.append(f"Its files are not as jaxresume wrote them: {error!r}.")
    finally:
        _collecting.reset(token)


def warn_of(name: str, found: Iterable[str]) -> None:
    for problem in found:
        log.warning("".join(c if c.isprintable() else "?" for c in f"{name}: {problem}"))


def _collect(record: logging.LogRecord) -> bool:
    found = _collecting.get(None)
    if found is None or record.levelno != logging.WARNING:
        return True
    if record.getMessage() not in found:
        found.append(record.getMessage())
    return False
