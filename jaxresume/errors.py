"""The ways a run ends early, each with the exit code that a scheduler acts on."""

import difflib
import numbers
from collections.abc import Iterable, Iterator

LOST_PEER = "another host was lost"
NOTICE = "notice"  # the reason of a stop at a preemption notice: the machine is about to go


class Error(Exception):
    """A failure whose message says all there is to say, so it is shown without a traceback."""

    exit_code = 1

    def full_text(self) -> str:
        return "\n".join([str(self), *getattr(self, "__notes__", ())])


class Refused(Error, ValueError):
    """A rerun cannot help: bad config or data, a change without consent, a run in use.

    The message names the cause and the way out. The command line exits with code 2.

    Example:
        >>> try:
        ...     jr.train("config.yaml", ["seed=1"])
        ... except jr.Refused as error:
        ...     print(error)
    """

    exit_code = 2


class MissingHere(Refused):
    """This machine lacks a package or credentials, which another may have."""


class Diverged(Refused):
    """Too many steps in a row were not finite."""


class SaveFailed(Error):
    """A checkpoint or the history could not be written. Older checkpoints are whole.

    Example:
        >>> try:
        ...     jr.train("config.yaml")
        ... except jr.SaveFailed:
        ...     free_some_space()  # and then train again
    """


class ReadFailed(Error):
    """Storage did not answer. That says nothing about what is stored, so a retry may work.

    Example:
        >>> try:
        ...     state = jr.restore("gs://bucket/runs/a")
        ... except jr.ReadFailed:
        ...     time.sleep(60)  # and then try again
    """


class EarlyExit(SystemExit):
    """Nothing is wrong, but the code after the loop must not take the run for finished."""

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
    """The run was asked to stop, and saved. Exits with code 3: only a person restarts it.

    It is a `SystemExit`, and no `Preempted`. `jaxresume stop` brings it about.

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
    """The sentence that follows 'unknown ...': the nearest right word, or else all of them."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
