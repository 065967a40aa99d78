"""Packing plans are made once on each machine, and kept in the user's cache."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from jaxresume import dry_run
from jaxresume.data.tokens.documents import Documents
from jaxresume.data.tokens.ends import DocumentEnds
from jaxresume.data.tokens.manifest import ENDS, sha256
from jaxresume.data.tokens.packing import Plan, make_plan
from jaxresume.messages import log
from jaxresume.storage import lock

_VERSION = 1
_ARRAYS = [field.name for field in dataclasses.fields(Plan)]
_CHECKSUMS = "checksums"


def plan_for(store: Documents, width: int) -> Plan:
    if dry_run.current():
        return _make(store, width)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxresume", "plans")
    folder = cache / f"{store.fingerprint}-{width}-v{_VERSION}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock.wait_for(folder):  # The processes of one machine share the work.
            if not _is_whole(folder):
                _save(_make(store, width), folder)
            mapped = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in _ARRAYS)
            return Plan(*map(np.asarray, mapped))
    except OSError as error:
        log.warning(
            f"Could not keep the packing plan in {cache}: {error.strerror or error}. It is made "
            "again at each start, until there is room there or XDG_CACHE_HOME is set."
        )
        return _make(store, width)


def _make(store: Documents, width: int) -> Plan:
    if isinstance(store.ends, DocumentEnds):
        store.ends.load()  # They are read three times here.
    store.verify(ENDS)  # Intact copies of the store would reuse a damaged copy's plan.
    return make_plan(store.ends, width, leave_out_long=store.chat is not None)


def _save(plan: Plan, folder: Path) -> None:
    for name in _ARRAYS:
        # By a rename, since another process may have the old file mapped.
        np.save(folder / "draft.npy", getattr(plan, name))
        os.replace(folder / "draft.npy", folder / f"{name}.npy")
    (folder / _CHECKSUMS).write_bytes(_checksums(folder))


def _is_whole(folder: Path) -> bool:
    kept = folder / _CHECKSUMS
    return kept.is_file() and kept.read_bytes() == _checksums(folder)


def _checksums(folder: Path) -> bytes:
    paths = filter(Path.is_file, (folder / f"{name}.npy" for name in _ARRAYS))
    return "".join(f"{sha256(path)}  {path.name}\n" for path in paths).encode()
