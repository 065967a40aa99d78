"""The temporary folder in which a command works."""

import contextlib
import os
import tempfile

from jaxresume.errors import Refused
from jaxresume.storage import files, paths
from jaxresume.storage.files import Path, PathLike


def scratch_folder(
    command: str, parent: PathLike | None, outside: Path | None = None
) -> contextlib.AbstractContextManager[str]:
    """A temporary folder in `parent`, which is created if needed and must not be in `outside`."""
    name = tempfile.gettempdir() if parent is None else os.fspath(parent)
    if not name or "://" in name:
        raise Refused(f"Cannot work in {name!r}. Give --scratch a local folder.")
    place = files.resolve(name)
    if outside and paths.lies_in(place, outside):
        raise Refused(f"Cannot work in {name}: it lies in the run. Give --scratch another folder.")
    try:
        os.makedirs(place, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=f"jaxresume-{command}-", dir=os.fspath(place))
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise Refused(f"Cannot work in {name}: {cause}. Give --scratch another folder.") from None
