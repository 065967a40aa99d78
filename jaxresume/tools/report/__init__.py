"""A run, or many runs together, as one self-contained HTML page."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxresume.errors import Refused, SaveFailed
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.storage import files
from jaxresume.storage.files import Path, PathLike
from jaxresume.tools.report import study_page, traces
from jaxresume.tools.report.curve import thin
from jaxresume.tools.report.page import page
from jaxresume.tools.report.traces import Trace
from jaxresume.tools.runs import finding, problems, runs
from jaxresume.tools.runs.reading import RunRow
from jaxresume.tools.status import snapshot


@dataclass(frozen=True)
class Written:
    out: str
    step: int
    bytes: int


@dataclass(frozen=True)
class WrittenForMany(Written):
    """`step` is that of the run that has come furthest."""

    runs: list[RunRow]


def report(run: PathLike | Sequence[PathLike], out: PathLike) -> Written:
    """Write an HTML page to `out`. Several runs, or a folder of runs, are drawn together."""
    if os.fspath(out).endswith("/"):
        raise Refused(f"{out} names a folder. Name the page itself, such as {out}report.html.")
    paths, target = [run] if isinstance(run, str | os.PathLike) else run, files.resolve(out)
    _check_target(target)
    if len(paths) == 1 and finding.is_run(files.resolve(paths[0])):
        return _of_one(RunDirectory.existing(paths[0]), target)
    return _of_many(runs(paths), target)


def _of_one(directory: RunDirectory, target: Path) -> Written:
    status, surveyed, _ = snapshot(directory)
    # A live run moves on, so the rows are read only up to the attempt and step of the snapshot.
    rows = History(directory, surveyed[-1].attempt.number).rows(0, status.step) if surveyed else ()
    metrics = traces.MetricLog()
    curve = thin(metrics.noting(rows), status.step)
    kept = directory.checkpoints.steps()
    text = page(directory.path.name, status, surveyed, curve, kept, metrics.thinned())
    return Written(str(target), status.step, _write(target, text))


def _of_many(rows: Sequence[RunRow], target: Path) -> WrittenForMany:
    furthest = max(row.step or 0 for row in rows)
    read = [_with_trace(row, furthest) for row in rows]
    size = _write(target, study_page.page(read))
    return WrittenForMany(str(target), furthest, size, [row for row, _ in read])


def _with_trace(row: RunRow, furthest: int) -> tuple[RunRow, Trace]:
    """Read the run's curves, and add to its row any damage that this reading finds."""
    trace = Trace([], {})
    with problems.collected() as found:
        if row.attempt and row.step:
            history = History(RunDirectory(row.run), row.attempt)
            trace = traces.trace(history.rows(0, row.step), row.step, furthest)
    new = [problem for problem in found if problem not in row.problems]
    problems.warn_of(row.name, new)
    return replace(row, problems=row.problems + new), trace


def _write(target: Path, text: str) -> int:
    content = text.encode(errors="backslashreplace")
    try:
        files.make_folder(target.parent, parents=True)
        files.write(target, content)
    except SaveFailed as error:  # The advice in that message is about checkpoints.
        raise Refused(f"Cannot write {target}: {error.__cause__}. Choose another place.") from error
    return len(content)


def _check_target(target: Path) -> None:
    """Refuse to overwrite anything but an HTML file, and warn of a name that is not HTML's."""
    is_page = target.suffix.lower() in (".html", ".htm")
    if target.name in files.names(target.parent) and (not is_page or files.read(target) is None):
        raise Refused(
            f"{target} is there already, and only an HTML file is overwritten. Choose another name."
        )
    if not is_page:
        log.warning(
            f"The report is always HTML, but the name {target.name} does not end in .html, so it "
            "may not open in a browser. For a PDF, print the page from a browser."
        )
