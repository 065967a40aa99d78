"""A run as one self-contained HTML page."""

import os
from dataclasses import dataclass

from jaxresume.errors import Refused, SaveFailed
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.summaries import survey
from jaxresume.storage import files
from jaxresume.storage.files import Path, PathLike
from jaxresume.tools.report.curve import thin
from jaxresume.tools.report.page import page
from jaxresume.tools.status import status_of


@dataclass(frozen=True)
class Written:
    out: str
    step: int
    bytes: int


def report(run: PathLike, out: PathLike) -> Written:
    if os.fspath(out).endswith("/"):
        raise Refused(f"{out} names a folder. Name the page itself, such as {out}report.html.")
    directory, target = RunDirectory.existing(run), files.resolve(out)
    _check_target(target)
    surveyed = survey(directory)
    status = status_of(directory, surveyed)
    # Held to the attempt and the step that were surveyed, since a live run moves on.
    rows = History(directory, surveyed[-1].attempt.number).rows(0, status.step) if surveyed else ()
    text = page(
        directory.path.name,
        status,
        surveyed,
        thin(rows, status.step),
        directory.checkpoints.steps(),
    )
    content = text.encode(errors="backslashreplace")
    try:
        files.make_folder(target.parent, parents=True)
        files.write(target, content)
    except SaveFailed as error:  # Its own advice is about checkpoints.
        raise Refused(f"Cannot write {target}: {error.__cause__}. Choose another place.") from error
    return Written(str(target), status.step, len(content))


def _check_target(target: Path) -> None:
    """An earlier page is replaced, and nothing else is."""
    is_page = target.suffix.lower() in (".html", ".htm")
    if target.name in files.names(target.parent) and (not is_page or files.read(target) is None):
        raise Refused(f"{target} is there already, and is no HTML file. Choose another name.")
