"""Recognise temporary files, backups and system files in a folder of data."""

import re
from collections.abc import Sequence

from jaxresume.data.shards.shard import is_beside_the_data
from jaxresume.storage import inputs
from jaxresume.storage.store import File

# numpy.save adds .npy to a temporary name.
_ENDING = re.compile(
    r"(\.(tmp|temp|gstmp|part|partial|incomplete|crdownload|download|aria2|bak|old|orig)|~"
    r"|\.tmp\.npy)$",
    re.IGNORECASE,
)
# Thumbnails, deleted files and snapshots of Synology, QNAP, macOS, Windows and Linux.
_SYSTEM_FOLDER = re.compile(
    r"(?:^|/)(@eaDir|#recycle|#snapshot|@Recycle|@Recently-Snapshot|@__thumb|__MACOSX"
    r"|\$RECYCLE\.BIN|\$Recycle\.Bin|System Volume Information|lost\+found)(?=/)"
)


def is_in_system_folder(file: File, name: str) -> bool:
    """Whether `file` is in a system folder, other than one that the user wrote in `name`."""
    return any(x not in inputs.expand(name).split("/") for x in _SYSTEM_FOLDER.findall(file.path))


def among(files: Sequence[File], name: str) -> list[File]:
    """The leftovers among the files of `name`. There are none if nothing else is data."""
    found = {x for x in files if _ENDING.search(x.path) or is_in_system_folder(x, name)}
    has_data = any(file not in found and not is_beside_the_data(file) for file in files)
    return [file for file in files if file in found] if has_data else []


def listed(files: Sequence[File]) -> str:
    """The first path, and the number of the others."""
    return files[0].path + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
