"""The ways a run ends early, each with the exit code that a scheduler acts on."""

import difflib
import numbers
from collections.abc import Iterable, Iterator

LOST_PEER = "another host was lost"
NOTICE = "notice"  # the reason of a stop at a preemption notice: the machine is about to go


class Error(Exception):
    """A failure that its message fully explains. The command line shows it with no traceback."""

    exit_code = 1

    def full_text(self) -> str:
        """The message, followed by the notes that were added to it."""
        return "\n".join([str(self), *getattr(self, "__notes__", ())])


class Refused(Error, ValueError):
    """Something must be fixed first. Running the same command again will not help.

    Usual causes are a mistake in the config or the data, a changed setting that `allow_change` does
    not name, and a run that another process is using. The message says what is wrong and how to fix
    it. The command line exits with code 2.

    Example:
        >>> try:
        ...     jr.train("config.yaml", ["seed=1"])
        ... except jr.Refused as error:
        ...     print(error)
    """

    exit_code = 2


class MissingHere(Refused):
    """This machine lacks a package or credentials. Another machine may have them."""


class Diverged(Refused):
    """Too many steps in a row were not finite, or `on_spike` has used up its recoveries."""


class SaveFailed(Error):
    """A checkpoint or the history could not be written. Older checkpoints are intact.

    Example:
        >>> try:
        ...     jr.train("config.yaml")
        ... except jr.SaveFailed:
        ...     free_some_space()  # and then train again
    """


class ReadFailed(Error):
    """A file could not be read. This does not mean that it is damaged, and a retry may work.

    Example:
        >>> try:
        ...     state = jr.restore("gs://bucket/runs/a")
        ... except jr.ReadFailed:
        ...     time.sleep(60)  # and then try again
    """


class EarlyExit(SystemExit):
    """The run stopped before its end, with no error. The code after its loop must not run."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(exit_code)
        self.exit_code, self.reason = exit_code, reason


class Preempted(EarlyExit):
    """The run stopped early, saved, and should be started again. Exits with code 75.

    It is a `SystemExit`, so the code after the run's block does not run. `reason` says why.

    Example:
        >>> try:
        ...     jr.train("config.yaml")
        ... except jr.Preempted as stop:
        ...     print(f"interrupted by {stop.reason}")
        ...     raise
    """

    def __init__(self, reason: str = "preempted") -> None:
        super().__init__(75, reason)


class Stopped(EarlyExit):
    """The run obeyed `jaxresume stop`, and saved. Exits with code 3.

    It is a `SystemExit`, but not a `Preempted`, because a scheduler should not restart the run.

    Example:
        >>> with contextlib.suppress(jr.Stopped):
        ...     jr.train("config.yaml")
    """

    def __init__(self, reason: str = "jaxresume stop") -> None:
        super().__init__(3, reason)


def as_report(error: BaseException) -> list[str]:
    """The kind and the message of an error, in a form that can be sent to another host."""
    if isinstance(error, Error):
        return [type(error).__name__, str(error)]
    return [Error.__name__, repr(error)]


def from_report(host: int, report: list[str]) -> Error:
    """The error to raise here for one that `host` has reported. It has the same exit code."""
    kind, message = report
    known = {each.__name__: each for each in _kinds(Error)}
    return known.get(kind, Error)(f"host {host}: {message}")


def _kinds(base: type[Error]) -> Iterator[type[Error]]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds(kind)


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int, refused unless it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise Refused(f"{name} must be a whole number of {minimum} or more, not {value!r}.")
    return int(value)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for an unknown word: the closest of `choices`, or all of them if none is close."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
