"""From a file's name, a folder or a glob to the files that it means on a local disk."""

import glob
import os
import sysconfig
from pathlib import Path

from jaxresume.errors import Refused


def expand(name: str) -> Path:
    return Path(os.path.expanduser(name.replace("${stdlib}", sysconfig.get_path("stdlib"))))


def find_files(name: str) -> tuple[list[Path], str | None]:
    """The files in the order of their paths, and a doubt if `name` can be read in two ways.

    A name that exists is taken as it is. So is the folder that a glob begins with.
    """
    path = expand(name)
    if os.path.isfile(path):
        return [path], None
    if os.path.isdir(path):
        if files := files_below(path):
            return files, None
        raise Refused(f"The folder {name} is empty: there is no data to read.")
    if os.path.exists(path):
        raise Refused(f"{name} is a pipe or a device. Data is read at random: save it to a file.")
    try:
        path.stat()
    except PermissionError as error:
        raise Refused(f"Cannot read {name}: {error.strerror}.") from None
    except (OSError, ValueError):
        pass  # No file has this name, so it may be a glob.
    folder = next(filter(os.path.isdir, path.parents), Path())
    literal = os.path.join(glob.escape(str(folder)), path.relative_to(folder))
    in_folder = _matching(literal)
    as_pattern = _matching(str(path)) if glob.has_magic(str(folder)) else in_folder
    if as_pattern and as_pattern != in_folder:
        return as_pattern, (
            f"{folder} is a folder, but as a pattern it also matches others, so {name} finds "
            f"{as_pattern[0]}. For the folder itself, write {literal}"
        )
    if in_folder:
        return in_folder, None
    where = "" if path.is_absolute() else f" (relative paths start from {Path.cwd()})"
    raise Refused(f"No such file or folder: {name}{where}.")


def files_below(folder: Path) -> list[Path]:
    return _matching(os.path.join(glob.escape(str(folder)), "**"))


def _matching(pattern: str) -> list[Path]:
    # Sorted, since the order of a listing differs from one machine to the next.
    found = sorted(Path(match) for match in glob.glob(pattern, recursive=True))
    return [file for file in found if not file.is_dir()]
