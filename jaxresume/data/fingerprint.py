"""Identify a dataset by its content, in bounded time."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxresume.data import lookahead
from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import Mixed
from jaxresume.data.pytrees import as_array
from jaxresume.data.records import load_record
from jaxresume.data.sources import Columns, Source, evenly_spaced

_SAMPLED_RECORDS = 64

Fingerprint = dict[str, Any]
# Makes a context to put around a read that may hang.
Watched = Callable[[], contextlib.AbstractContextManager[object]]


def fingerprint(source: Source, watched: Watched = contextlib.nullcontext) -> Fingerprint:
    """A source's length, a hash of a fixed sample of records, and a hash of each column if any."""
    if isinstance(source, Mixed):
        members = {name: fingerprint(member, watched) for name, member in source.members.items()}
        return {"records": len(source), "sources": members}
    if isinstance(source, ImageFolder):
        return {"records": len(source), **source.stored_fingerprint()}
    if isinstance(source, Columns):
        return source.watch.read(lambda: _fingerprint(source, watched))
    return _fingerprint(source, watched)


def _fingerprint(source: Source, watched: Watched) -> Fingerprint:
    sample = hashlib.sha256()
    numbers = evenly_spaced(len(source), _SAMPLED_RECORDS)
    expected = lookahead.expect(source, np.array(numbers))
    for number in numbers:
        with watched():
            _add_to_hash(sample, load_record(source, number))
    del expected
    columns = source.content if isinstance(source, Columns) else {}
    return {"records": len(source), "sample": sample.hexdigest()[:32], **columns}


def digest(source: Source, earlier: str = "") -> str:
    """A short hash of the fingerprint and of `earlier`, the digest of sources read before."""
    text = earlier + json.dumps(fingerprint(source), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def difference(before: Fingerprint, now: Fingerprint) -> str | None:
    """Say how two datasets differ, or return None. Only keys that both have are compared."""
    if "sources" in before or "sources" in now:
        return _difference_of_mixtures(before.get("sources"), now.get("sources"))
    if before["records"] != now["records"]:
        return f"it had {before['records']} records and now has {now['records']}"
    differing = [key for key in before if key in now and before[key] != now[key]]
    if columns := [key.partition(":")[2] for key in differing if ":" in key]:
        return f"it has as many records as before, with other values in {', '.join(columns)}"
    return "it has as many records as before, with other content" if differing else None


def _difference_of_mixtures(before: Fingerprint | None, now: Fingerprint | None) -> str | None:
    # A new source is not reported here. Its weight is reported as a changed setting.
    if before is None or now is None:
        return "it was a mixture and no longer is" if before else "it has become a mixture"
    for name in before:
        if name not in now:
            return f"the source {name} is gone (to retire a source, give it the weight 0)"
        if how := difference(before[name], now[name]):
            return f"the source {name} has changed: {how}"
    return None


def _add_to_hash(digest: "hashlib._Hash", value: object) -> None:
    """Hash by value. A repr may hold an address, so an unknown object counts by its type only."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = [(str(key), value[key]) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        digest.update(f"[{len(value)}".encode())
        for item in value:
            _add_to_hash(digest, item)
        return
    array = as_array(value, "A value in the records")
    if not array.dtype.hasobject:
        digest.update(f"{array.dtype.name}{list(array.shape)}".encode() + array.tobytes())
    elif array.ndim:
        _add_to_hash(digest, array.tolist())
    else:
        digest.update(type(value).__name__.encode())
