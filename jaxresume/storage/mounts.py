"""Which kind of file system a local path is on."""

import os
import re

_TABLE = "/proc/mounts"


def is_gcsfuse(path: os.PathLike[str]) -> bool:
    """False also where the system has no table of mounts, as on macOS."""
    try:
        with open(_TABLE, "rb") as table:
            mounts = [line.split(b" ")[:3] for line in table]
    except OSError:
        return False
    inside = os.fsencode(os.path.realpath(path)) + b"/"
    found = False
    # The deepest mount above the path counts. Of two in one place, the later one does.
    for source, place, kind in sorted(mounts, key=lambda mount: len(mount[1])):
        if inside.startswith(_unescaped(place).rstrip(b"/") + b"/"):
            found = b"gcsfuse" in kind or source == b"gcsfuse"
    return found


def _unescaped(name: bytes) -> bytes:
    """The table writes a space as \\040."""
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), name)
