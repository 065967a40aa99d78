"""The `jaxresume` logger, and the formats for steps, metrics, speeds, sizes and durations."""

import logging
import time
from collections.abc import Mapping

log = logging.getLogger("jaxresume")

_REPEAT_SECONDS = 10


class Formatter(logging.Formatter):
    """Prints the bare message. Warnings and errors get their level as a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return level + super().format(record)


def show_by_default(first_host: bool) -> None:
    """Print to standard error, unless the program has set up logging for itself."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO if first_host else logging.ERROR)
    if not log.handlers and all(map(_left_by_absl, logging.root.handlers)):
        show_with(logging.StreamHandler())


def _left_by_absl(handler: logging.Handler) -> bool:
    """Whether the handler comes from the `logging.basicConfig()` that importing Grain calls."""
    return (
        type(handler) is logging.StreamHandler
        and getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
        and logging.root.level == logging.WARNING
    )


class _NoRepeats(logging.Filter):
    """Drops a warning that was just shown, as when a damaged file is read several times."""

    def __init__(self) -> None:
        super().__init__()
        self._said_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        now, text = time.monotonic(), record.getMessage()
        self._said_at = {x: at for x, at in self._said_at.items() if now - at < _REPEAT_SECONDS}
        is_new = text not in self._said_at
        self._said_at.setdefault(text, now)
        return is_new


def show_with(handler: logging.Handler) -> None:
    handler.setFormatter(Formatter())
    handler.addFilter(_NoRepeats())
    log.handlers = [handler]
    log.propagate = False


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def metrics(values: Mapping[str, float | None]) -> str:
    shown = ((name, "not finite" if x is None else f"{x:.5g}") for name, x in values.items())
    return ", ".join(f"{name} {text}" for name, text in shown)


def speed(
    examples_per_second: float, tokens_per_second: float | None = None, mfu: float | None = None
) -> str:
    unit = "tokens" if tokens_per_second else "examples"
    rate = f"{tokens_per_second or examples_per_second:,.0f} {unit}/s"
    return f"{rate}, MFU {mfu:.1%}" if mfu else rate


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
