"""The files that a user names for reading: by a file's name, a folder or a glob, in any store."""

import errno
import fnmatch
import functools
import glob
import os
import re
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxresume import dry_run
from jaxresume.errors import Refused
from jaxresume.storage import copies, files
from jaxresume.storage.bucket import Bucket
from jaxresume.storage.copies import fetch as fetch
from jaxresume.storage.store import File, PathLike
from jaxresume.storage.stores import bucket_for

_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Matches:
    """What one name stands for, in the order of the paths."""

    names: list[str]
    is_file: bool = False
    is_folder: bool = False  # as the name is written, with no wildcard or variable
    doubt: str | None = None  # if the name can be read in two ways
    objects: Mapping[str, File] | None = None

    @functools.cached_property
    def files(self) -> list[File]:
        """Each with its size, and in a bucket with its generation. Nothing is downloaded."""
        if self.objects is not None:
            return [self.objects[name] for name in self.names]
        with files.reading(self.names[0] if self.names else ""):
            return [File(name, os.path.getsize(name)) for name in self.names]

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """A path on this machine for each of these names."""
        if self.objects is None:
            return [Path(name) for name in names]
        return copies.fetch([self.objects[name] for name in names])


def expand(name: str) -> str:
    """With `~` and `${stdlib}` replaced. A URL has neither."""
    if bucket_for(name):
        return name
    return str(Path(os.path.expanduser(name.replace("${stdlib}", sysconfig.get_path("stdlib")))))


def match(name: str) -> Matches:
    """The files that `name` stands for. Refused if there are none, unless it is an empty folder."""
    bucket = bucket_for(name)
    if bucket is None:
        dry_run.require_at_hand(name)
        return _on_disk(name)
    alone = None if name.endswith("/") else files.find(name)
    objects = {found.path: found for found in ([alone] if alone else _in_bucket(bucket, name))}
    if not objects:
        raise Refused(f"No such file or folder: {name}.")
    is_folder = not alone and not glob.has_magic(name)
    return Matches(list(objects), alone is not None, is_folder, objects=objects)


def head(name: str, count: int) -> bytes:
    """The first bytes of a file or a pipe. It raises `OSError` where no retry can help."""
    if not bucket_for(name):
        with open(os.path.expanduser(name), "rb") as file:
            return file.read(count)
    if (content := files.head(name, count)) is None:
        raise FileNotFoundError(errno.ENOENT, "No such object", name)
    return content


def can_be_read_twice(name: PathLike) -> bool:
    """False for a pipe. This makes no request, so it is true for any URL of a bucket."""
    return bool(bucket_for(name)) or os.path.isfile(name)


def needs_network(name: PathLike) -> bool:
    """Whether `name` is in a bucket. For a command that promises to make no request."""
    return bucket_for(name) is not None


def _on_disk(name: str) -> Matches:
    """The matches on a disk. An existing path is not a pattern, nor is a glob's leading folder."""
    path = Path(expand(name))
    if os.path.isfile(path):
        return Matches([str(path)], is_file=True)
    if os.path.isdir(path):
        below = _glob(os.path.join(glob.escape(str(path)), "**"))
        return Matches(below, is_folder="${stdlib}" not in name)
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
    in_folder = _glob(literal)
    as_pattern = _glob(str(path)) if glob.has_magic(str(folder)) else in_folder
    if as_pattern and as_pattern != in_folder:
        doubt = (
            f"{folder} is a folder, but as a pattern it also matches others, so {name} finds "
            f"{as_pattern[0]}. For the folder itself, write {literal}"
        )
        return Matches(as_pattern, doubt=doubt)
    if in_folder:
        return Matches(in_folder)
    where = "" if path.is_absolute() else f" (relative paths start from {Path.cwd()})"
    raise Refused(f"No such file or folder: {name}{where}.")


def _glob(pattern: str) -> list[str]:
    # Sorted, since the order of a listing differs from one machine to the next.
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))
    return [str(file) for file in found if not file.is_dir()]


def _in_bucket(bucket: Bucket, url: str) -> list[File]:
    """The objects of a folder or a glob: those that a local disk would give, in the same order."""
    pattern = ["**"]
    with files.reading(url):
        objects = bucket.below(url)
        if not objects and (wildcard := _WILDCARD.search(url)):
            fixed = url[: wildcard.start()]
            folder = fixed[: fixed.rindex("/") + 1]
            objects = {x.path.removeprefix(folder): x for x in bucket.service.listing(fixed)[0]}
            pattern = url.removeprefix(folder).split("/")
    paths = sorted(name.split("/") for name in objects)
    return [objects["/".join(parts)] for parts in paths if parts[-1] and _matches(parts, pattern)]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the path fits the pattern. As in `glob`, no wildcard matches a leading dot."""
    if not parts or not pattern:
        return not parts and not pattern
    hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        deeper = _matches(parts[1:], pattern) or (len(parts) == len(pattern) == 1)
        return (deeper and not hidden) or _matches(parts, pattern[1:])
    fits = fnmatch.fnmatchcase(parts[0], pattern[0]) and not hidden
    return fits and _matches(parts[1:], pattern[1:])
