"""Whole copies of objects, for the formats that cannot be read by ranges."""

import base64
import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxresume import dry_run, messages
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.storage import bucket, cache, files, lock
from jaxresume.storage.store import File
from jaxresume.storage.stores import bucket_for

_PART_BYTES = 16 * 2**20
# If the bucket has no CRC32C for an object, this file has the CRC32C of the downloaded bytes.
_CHECKSUM = "crc32c"
_CHECKSUM_BYTES = 4

# A caller may open a copy again at any time, so these claims last as long as the process.
_claims: dict[tuple[Path, ...], cache.Claim] = {}


def fetch(found: Sequence[File]) -> list[Path]:
    """A local path for each file. An object is copied, under its own name and at its generation.

    Raises `Refused` if the copies do not fit `data.cache_limit` or the disk.
    """
    if objects := [each for each in found if bucket_for(each.path)]:
        dry_run.require_small(objects[0].path, sum(each.size for each in objects))
        _claim(objects)
        if missing := [each for each in objects if not os.path.isfile(_place(each))]:
            log.info(f"copying {_listed(missing)} to {cache.folder()}")
        bucket.each(_copy, objects)
    return [_place(each) for each in found]


def download(found: File, target: os.PathLike[str]) -> bytes:
    """Write the object to the file `target`, and return the CRC32C of its bytes."""
    import google_crc32c

    checksum = google_crc32c.Checksum()
    with open(target, "wb") as file:
        for start in range(0, found.size, _PART_BYTES):
            part = files.store_for(found.path).read_part(found, start, _PART_BYTES)
            checksum.update(part)
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
    if found.crc32c and base64.b64decode(found.crc32c) != checksum.digest():
        raise OSError(errno.EIO, "what arrived does not match its checksum", found.path)
    return bytes(checksum.digest())


def _claim(objects: list[File]) -> None:
    sizes = {_entry(x).name: x.size + (0 if x.crc32c else _CHECKSUM_BYTES) for x in objects}
    try:
        claim = cache.Claim(sizes, cache.current_limit(), optional=False)
    except cache.NoRoom as reason:
        raise Refused(
            f"{_listed(objects)} cannot be read in pieces, and cannot be copied to this machine, "
            f"because {reason}. Raise data.cache_limit (in Python: cache_limit=), set "
            "XDG_CACHE_HOME to a larger disk, or store the data as .npy files or tokens."
        ) from None
    except OSError as error:
        raise _failure(objects[0], error) from error
    _claims[tuple(map(_entry, objects))] = claim


def _listed(objects: list[File]) -> str:
    more = f" and {len(objects) - 1} more" if len(objects) > 1 else ""
    return f"{objects[0].path}{more} ({messages.size(sum(each.size for each in objects))})"


def _entry(found: File) -> Path:
    return cache.folder() / hashlib.sha256(found.path.encode()).hexdigest()[:32]


def _place(found: File) -> Path:
    if not bucket_for(found.path):
        return Path(found.path).absolute()
    version = str(found.generation)
    if not version.isdecimal():  # An ETag may hold any character.
        version = str(int.from_bytes(hashlib.sha256(version.encode()).digest()[:16]))
    return _entry(found) / version / found.path.rpartition("/")[2]


def _copy(found: File) -> None:
    place, entry = _place(found), _entry(found)
    # Its own name, in case this process is paused and another takes over its lease.
    draft = entry / f"draft-{uuid.uuid4().hex}"
    try:
        with lock.wait_for(entry):  # The processes of one machine share one download.
            if place.is_file():
                if _matches_checksum(found):
                    return
                log.warning(f"The copy of {found.path} in {entry} is damaged. It is copied again.")
            _delete_older(entry.iterdir())
            try:
                checksum = download(found, draft)
                if not found.crc32c:
                    (entry / _CHECKSUM).write_bytes(checksum)
                place.parent.mkdir()
                os.replace(draft, place)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise _failure(found, error) from error


def _matches_checksum(found: File) -> bool:
    import google_crc32c

    checksum, noted = google_crc32c.Checksum(), _entry(found) / _CHECKSUM
    with open(_place(found), "rb") as file:
        while part := file.read(_PART_BYTES):
            checksum.update(part)
    if found.crc32c:
        return bool(base64.b64decode(found.crc32c) == checksum.digest())
    return noted.is_file() and bool(noted.read_bytes() == checksum.digest())


def _delete_older(paths: Iterable[Path]) -> None:
    for path in list(paths):
        if path.name.isdecimal():
            shutil.rmtree(path)
        elif path.name.startswith("draft"):
            path.unlink(missing_ok=True)


def _failure(found: File, error: OSError) -> ReadFailed:
    is_local = error.filename != found.path
    advice = "Make room there, or set XDG_CACHE_HOME." if is_local else "Try again."
    return ReadFailed(
        f"Could not copy {found.path} to {cache.folder()}: {error.strerror}. {advice}"
    )
