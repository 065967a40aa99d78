"""Notice evaluation data that is also trained on."""

import functools
import os

from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import members_of
from jaxresume.data.sources import Columns
from jaxresume.messages import log

# With more files, only links to folders are resolved, since each file would cost a system call.
_LINKS_FOLLOWED_UP_TO = 10_000


def warn_of_shared_files(train: object, held_out: object) -> None:
    """Warn if two opened sources read the same file. It compares paths, and not content."""
    if not (evaluated := _paths(held_out)):
        return
    trained = _paths(train)
    if shared := [path for real, path in evaluated.items() if real in trained]:
        more = f" and {len(shared) - 1:,} more" if len(shared) > 1 else ""
        log.warning(
            f"The training data includes {shared[0]}{more} of the evaluation data, so the "
            "evaluation is not of unseen data. For a new run, name the training files with a glob "
            "that leaves the evaluation files out."
        )


def _paths(data: object) -> dict[str, str]:
    """The path of each file that is read, keyed by that path with its links resolved."""
    paths: list[str] = []
    for source in members_of(data):
        if isinstance(source, Columns | ImageFolder):
            paths += [os.fspath(file.path) for file in source.files or source.watch.files]
    if len(paths) <= _LINKS_FOLLOWED_UP_TO:
        return {os.path.realpath(path): path for path in paths}
    real = functools.cache(os.path.realpath)
    return {os.path.join(real(os.path.dirname(x)), os.path.basename(x)): x for x in paths}
