"""What the listener needs of a place where a notice may appear."""

from typing import Protocol


class NoAnswer(Exception):
    """It could not be found out whether there is a notice. A later try may work."""


class Source(Protocol):
    poll_seconds: float

    def look(self) -> str | None:
        """What is about to happen to this machine, if anything. It may raise `NoAnswer`."""
