"""A run's surviving history, as the same rows however often the run was stopped."""

from collections.abc import Iterator

from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.journal import Line
from jaxresume.storage.files import PathLike

_SHOWN = ("step", "epoch", "examples", "batch", "loss", "skipped", "metrics", "epoch_loss", "eval")


def history(run: PathLike, *, speed: bool = False) -> Iterator[Line]:
    """`speed` adds how fast each step ran, which alone differs from one such run to another."""
    shown = (*_SHOWN, "speed") if speed else _SHOWN
    rows = (row.to_line() for row in History(RunDirectory.existing(run)).steps())
    return ({key: row[key] for key in shown if key in row} for row in rows)
