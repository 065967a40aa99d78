"""From the path that a user types to one that every library underneath can use."""

import os
import re

from jaxresume.errors import Refused
from jaxresume.storage.store import Path, PathLike
from jaxresume.storage.stores import BY_SCHEME, bucket_for

# In bytes: Linux's limits on a name and on a path, and a bucket's on an object's name.
_LONGEST_NAME = 255
_LONGEST_PATH = 4095
_LONGEST_KEY = 1024
# What Orbax and TensorStore add to a run's path for the deepest file of a checkpoint.
_ROOM_FOR_A_RUN = 128

# What TensorStore and Orbax cannot take in a local path, and why.
_NOT_FOR_ARRAYS = {
    r"\\": "TensorStore reads a backslash as a slash",
    r"\.__lock(/|$)": "TensorStore keeps names that end in .__lock for itself",
    r"gs:(/|$)": "Orbax takes a name that ends in gs: for a bucket",
    "[\ud800-\udfff]": "TensorStore takes only names in UTF-8",
}


def resolve(path: PathLike) -> Path:
    """An absolute path, which Orbax insists on."""
    name = os.fspath(path)
    if bucket := bucket_for(name):
        bucket.service.prepare(name)
        return Path(name)
    if (scheme := name.partition("/")[0] + "//") in BY_SCHEME and "/" in name:
        raise Refused(
            f"Cannot use the path {name!r}: write {scheme}, in a str (pathlib drops a /)."
        )
    if not name or "://" in name:
        urls = " or ".join(f"{scheme}bucket/path" for scheme in BY_SCHEME)
        raise Refused(f"Cannot use the path {name!r}: give a local folder, or {urls}.")
    local = Path(_absolute(name))
    if "://" in os.fspath(local):
        raise Refused(f"Cannot use the path {name!r}: Orbax takes it for {local}. Link to it.")
    return local


def require_fit_for_arrays(folder: Path) -> None:
    """Refuse a folder in which TensorStore cannot keep arrays, or would keep them elsewhere."""
    name = os.fspath(folder)
    for pattern, reason in _NOT_FOR_ARRAYS.items():
        # A bucket's names may hold anything that `resolve` lets through.
        if re.search(pattern, name) and not bucket_for(name):
            raise Refused(
                f"Cannot keep a checkpoint under {name!r}: {reason}. Rename that folder, or give "
                "the full path of a link to it."
            )


def require_fit_for_checkpoints(folder: Path) -> None:
    """Refuse a folder in which a save would fail, before any work is done for it."""
    require_fit_for_arrays(folder)
    name = os.fspath(folder)
    in_bucket = bucket_for(name)
    length = len(os.fsencode(name.split("/", 3)[-1] if in_bucket else name))
    longest = (_LONGEST_KEY if in_bucket else _LONGEST_PATH) - _ROOM_FOR_A_RUN
    if length > longest:
        raise Refused(
            f"The path {name[:60]!r}... has {length} bytes, which leaves no room for the names of "
            f"a checkpoint's files. Choose one of at most {longest}."
        )


def real(path: PathLike) -> Path:
    """The path with its links followed. A bucket has none."""
    return Path(path if bucket_for(path) else os.path.realpath(path))


def is_root(folder: Path) -> bool:
    """Whether it is the top of a disk or of a bucket. A bucket's name is no folder's name."""
    return os.fspath(folder).count("/") == 2 if bucket_for(folder) else folder == folder.parent


def lies_in(path: PathLike, folder: PathLike) -> bool:
    """Whether `path` is `folder` or is below it, once links are followed."""
    inner, outer = (x if bucket_for(x) else os.path.realpath(x) for x in (path, folder))
    return f"{inner}/".startswith(f"{outer}/")


def _absolute(name: str) -> str:
    try:
        encoded = os.fsencode(name)
    except UnicodeEncodeError:
        raise Refused(f"Cannot use the path {name!r}: this system cannot encode it.") from None
    if b"\0" in encoded:
        raise Refused(f"Cannot use the path {name!r}: leave out the null character.")
    given = os.path.expanduser(name)
    try:
        # POSIX lets a path start with two slashes, and TensorStore does not.
        absolute = re.sub("^//", "/", os.path.abspath(given))
    except FileNotFoundError:
        raise Refused(
            f"Cannot use the path {name!r}: the working directory has been deleted. Change to "
            "another, or give a full path."
        ) from None
    if ".." in given.split("/"):
        absolute = _after_links(given, absolute)
    encoded = os.fsencode(absolute)
    if len(encoded) > _LONGEST_PATH or _has_too_long_a_name(absolute):
        raise Refused(
            f"The path {absolute[:60]!r}... is too long. A name may have {_LONGEST_NAME} bytes, "
            f"and a whole path {_LONGEST_PATH}."
        )
    return absolute


def _has_too_long_a_name(path: str) -> bool:
    # Some file systems count characters, not bytes. What exists is not too long.
    while not os.path.lexists(path):
        path, name = os.path.split(path)
        if len(os.fsencode(name)) > _LONGEST_NAME:
            return True
    return False


def _after_links(given: str, as_text: str) -> str:
    """Choose between the two meanings of a path that has `link/..` in it.

    To the system, that is the folder above the link's target. `as_text` just drops both names.
    The system's meaning is used, unless something is already stored under `as_text`.
    """
    real = os.path.realpath(given)
    if real == os.path.realpath(as_text):
        return as_text
    if os.path.lexists(real) and os.path.lexists(as_text):
        raise Refused(
            f"The path {given!r} has '..' after a link, so it may mean {real} or {as_text}. Both "
            "exist. Give one of them."
        )
    return as_text if os.path.lexists(as_text) else real
