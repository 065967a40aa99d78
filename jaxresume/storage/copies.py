"""Local copies of data in a bucket, so that it can be mapped and read at random."""

import base64
import errno
import hashlib
import os
import shutil
import uuid
from pathlib import Path

from jaxresume import messages
from jaxresume.errors import ReadFailed
from jaxresume.messages import log
from jaxresume.storage import bucket, files, lock
from jaxresume.storage.store import File
from jaxresume.storage.stores import bucket_for

_PART_BYTES = 16 * 2**20


def fetch(objects: list[File]) -> list[Path]:
    """A local path for each. A copy keeps its file name, and is of one generation: never stale."""
    if missing := [x for x in objects if bucket_for(x.path) and not _is_copied(x)]:
        size = messages.size(sum(found.size for found in missing))
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        log.info(f"copying {missing[0].path}{more} ({size}) to {_cache()}")
        bucket.each(_copy, missing)
    return [_place(found) for found in objects]


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxresume", "data")


def _place(found: File) -> Path:
    if not bucket_for(found.path):
        return Path(found.path).absolute()
    entry = hashlib.sha256(found.path.encode()).hexdigest()[:32]
    return _cache() / entry / str(found.generation) / found.path.rpartition("/")[2]


def _is_copied(found: File) -> bool:
    place = _place(found)
    return os.path.isfile(place) and os.path.getsize(place) == found.size


def _copy(found: File) -> None:
    place = _place(found)
    entry = place.parents[1]
    # Its own name, in case this process is paused and another takes over its lease.
    draft = entry / f"draft-{uuid.uuid4().hex}"
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with lock.wait_for(entry):  # The processes of one machine share one download.
            if _is_copied(found):
                return
            for older in list(entry.iterdir()):
                if older.name.isdecimal():
                    shutil.rmtree(older)
                elif older.name.startswith("draft"):
                    older.unlink(missing_ok=True)
            try:
                download(found, draft)
                place.parent.mkdir()
                os.replace(draft, place)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        local = error.filename != found.path
        advice = "Make room there, or set XDG_CACHE_HOME." if local else "Try again."
        raise ReadFailed(
            f"Could not copy {found.path} to {_cache()}: {error.strerror}. {advice}"
        ) from error


def download(found: File, target: os.PathLike[str]) -> None:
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
