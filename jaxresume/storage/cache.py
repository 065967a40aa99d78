"""The folder with this machine's copies of bucket data, and the limit on its size.

Each copy is an entry: a folder of its own. A process claims the entries that it uses, and room is
made by deleting unclaimed ones, the least recently used first.
"""

import contextlib
import contextvars
import fcntl
import json
import math
import numbers
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from jaxresume import dry_run, messages
from jaxresume.errors import Refused
from jaxresume.storage import files, lock

_ENTRY = re.compile(r"[0-9a-f]{32}")
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?(?:([kmgtp])(i?))?b?", re.IGNORECASE)
_CLAIMS = "claims"
_MOST_LEFT_FREE = 10 * 10**9
_LEAST_LIKELY_LIMIT = 10**6  # A smaller number of bytes was probably meant as MB or GB.
# Where there are no file locks, nobody can tell whether a claim's process lives.
_CLAIM_SECONDS_WITHOUT_LOCKS = 7 * 24 * 3600

_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("limit", default=None)
# For each folder of claims and process id, the file that this process keeps locked while it lives.
_liveness_files: dict[tuple[Path, int], IO[bytes]] = {}


class NoRoom(Exception):
    """Its text completes the sentence "It is not copied, because ..."."""


def parse_limit(value: object, name: str) -> int | None:
    """In bytes, from a number of them or from a text such as `20GB` or `1.5TiB`."""
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and 0 <= (count := float(value)) < math.inf:  # type: ignore[arg-type]
        _warn_of_missing_unit(count, name)
        return int(count)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        if match[0] == match[1]:
            _warn_of_missing_unit(float(match[1]), name)
        power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
        return round(float(match[1]) * int((1024 if match[3] else 1000) ** power))
    raise Refused(f"{name} must be a size such as 20GB or 500MiB, or 0, not {value!r}.")


def _warn_of_missing_unit(count: float, name: str) -> None:
    if 0 < count < _LEAST_LIKELY_LIMIT:
        messages.log.warning(
            f"{name} is {count:g} with no unit, which means {count:g} bytes, so almost no data can "
            f"be copied. Add a unit, as in {count:g}GB, or set it to 0 to copy nothing."
        )


@contextlib.contextmanager
def limited_to(limit: int | None) -> Iterator[None]:
    """Data that is opened inside keeps this limit. None leaves the limit as it is."""
    token = _limit.set(_limit.get() if limit is None else limit)
    try:
        yield
    finally:
        _limit.reset(token)


def current_limit() -> int | None:
    """None if the user has set none."""
    return _limit.get()


def folder() -> Path:
    if check := dry_run.current():
        return check.scratch / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxresume", "data")


class Claim:
    """Keeps entries from being deleted, for as long as this object and its process live.

    Args:
        sizes: The bytes that each entry takes once it is complete.
        limit: The most that all entries may take. Without one, optional copies may take half of
            the room that the disk would have with no copies on it, and others may take all.
        optional: The data can also be read in place.

    Raises:
        NoRoom: They do not fit.
        OSError: The folder cannot be written.
    """

    def __init__(self, sizes: Mapping[str, int], limit: int | None, optional: bool) -> None:
        if limit == 0:
            raise NoRoom("data.cache_limit is 0")
        root = folder()
        (root / _CLAIMS).mkdir(parents=True, exist_ok=True)
        with lock.wait_for(root):
            _make_room(root, sizes, limit, optional)
            self._root, self._least_free = root, _left_free(root) // 2
            path = Path(f"{_liveness_file(root / _CLAIMS)}.{uuid.uuid4().hex}")
            weakref.finalize(self, _withdraw, path, os.getpid())
            path.write_text(json.dumps(sizes))
            for name in sizes:
                (root / name).mkdir(exist_ok=True)
                os.utime(root / name)

    def is_disk_nearly_full(self) -> bool:
        """Whether a copy in the background should end, so that checkpoints still have room."""
        return shutil.disk_usage(self._root).free < self._least_free


@dataclass(frozen=True)
class _Entry:
    size: int = 0  # with the holes that are still to be filled
    on_disk: int = 0
    used_at: float = 0

    @classmethod
    def at(cls, path: Path) -> "_Entry":
        found = []
        for parent, _, names in os.walk(path):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # a draft that has been renamed
                    found.append(os.stat(os.path.join(parent, name)))
        on_disk = sum(min(each.st_size, each.st_blocks * 512) for each in found)
        return cls(sum(each.st_size for each in found), on_disk, path.stat().st_mtime)


def _make_room(root: Path, wanted: Mapping[str, int], limit: int | None, optional: bool) -> None:
    entries = {x.name: _Entry.at(x) for x in root.iterdir() if _ENTRY.fullmatch(x.name)}
    in_use, disk = _claimed(root / _CLAIMS), shutil.disk_usage(root)
    claimed = {**in_use, **wanted}
    on_disk = {name: entries.get(name, _Entry()).on_disk for name in claimed}
    to_come = sum(max(0, size - on_disk[name]) for name, size in claimed.items())
    is_complete = all(on_disk[name] >= size for name, size in wanted.items())
    unused = sorted(entries.keys() - claimed.keys(), key=lambda name: entries[name].used_at)

    most = math.inf if limit is None else limit
    if limit is None and optional and not is_complete:
        most = (disk.free + sum(entry.on_disk for entry in entries.values())) // 2
    free = math.inf if is_complete else disk.free - optional * _left_free(root)
    total, can_free = sum(claimed.values()), sum(entries[name].on_disk for name in unused)

    if total <= most and to_come <= free + can_free:
        _delete(root, {name: entries[name] for name in unused}, most - total, to_come - free)
        return
    if limit is not None:  # It may have been lowered since these were made.
        others = sorted(entries.keys() - in_use.keys(), key=lambda name: entries[name].used_at)
        _delete(root, {name: entries[name] for name in others}, limit - sum(in_use.values()), 0)
    if total <= most:
        raise NoRoom(f"the disk of {root} has only {messages.size(disk.free)} free")
    bound = "half of the free disk" if limit is None else "data.cache_limit"
    taken = total - sum(wanted.values())
    beside = f", of which other data in use takes {messages.size(taken)}" if taken else ""
    raise NoRoom(f"it does not fit {bound} ({messages.size(most)}{beside})")


def _delete(root: Path, entries: Mapping[str, _Entry], may_stay: float, to_free: float) -> None:
    """Delete entries in their order, until the rest is small enough and enough has been freed."""
    size = sum(entry.size for entry in entries.values())
    for name, entry in entries.items():
        if size <= may_stay and to_free <= 0:
            return
        shutil.rmtree(root / name)
        size, to_free = size - entry.size, to_free - entry.on_disk


def _left_free(root: Path) -> int:
    """How many bytes of the disk an optional copy must leave free."""
    disk = shutil.disk_usage(root)
    return min(disk.total // 10, disk.free // 2, _MOST_LEFT_FREE)


def _claimed(claims: Path) -> dict[str, int]:
    """The entries that living processes use, with their sizes. Other claims are deleted."""
    paths, sizes = list(claims.iterdir()), {}
    alive = {path.name for path in paths if not path.suffix and _is_held(path)}
    for path in paths:
        if path.stem not in alive:
            path.unlink(missing_ok=True)
        elif path.suffix:
            # It may just have been withdrawn, or a full disk may have cut it short.
            with contextlib.suppress(FileNotFoundError, ValueError):
                sizes.update(json.loads(path.read_bytes()))
    return sizes


def _is_held(path: Path) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return time.time() - path.stat().st_mtime < _CLAIM_SECONDS_WITHOUT_LOCKS
    return False


def _liveness_file(claims: Path) -> str:
    """The name of a file that is locked until this process ends, however it ends."""
    key = claims, os.getpid()
    if key not in _liveness_files or not os.path.exists(_liveness_files[key].name):
        _liveness_files[key] = open(claims / uuid.uuid4().hex, "wb")  # noqa: SIM115
        if lock.works_in(files.Path(claims)):
            fcntl.flock(_liveness_files[key], fcntl.LOCK_EX)
    os.utime(_liveness_files[key].name)
    return _liveness_files[key].name


def _withdraw(claim: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has a copy of the object.
        with contextlib.suppress(OSError):  # Then it ends with the process.
            claim.unlink()
