"""A run's history. The rows are the same however often the run was stopped."""

from collections.abc import Iterator

from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.journal import Line
from jaxresume.run.directory.rows import Row
from jaxresume.storage.files import PathLike


def history(run: PathLike, *, speed: bool = False) -> Iterator[Line]:
    """One dict for each step. With `speed`, each also says how fast the step ran."""
    return (_shown(row, speed) for row in History(RunDirectory.existing(run)).steps())


def _shown(row: Row, speed: bool) -> Line:
    shown: Line = {
        "step": row.step,
        "epoch": row.epoch,
        "examples": row.examples,
        "batch": row.batch,
        "loss": row.loss,
        "skipped": row.skipped,
    }
    if row.metrics is not None:
        shown["metrics"] = row.metrics
    if row.epoch_loss is not None:
        shown["epoch_loss"] = row.epoch_loss
    if row.evaluation:
        shown["eval"] = row.evaluation.metrics
    if speed and row.speed:
        shown["speed"] = row.speed.known()
    return shown
