"""Extents of objects as one run of bytes, read in place or from a copy as far as there is one."""

import functools
import hashlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

from jaxresume import background, dry_run, messages
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.storage import cache, fetching, files, ranged
from jaxresume.storage.layout import Layout
from jaxresume.storage.partial_copy import PartialCopy
from jaxresume.storage.range_client import Extent, changed
from jaxresume.storage.store import File

Range = tuple[int, int]  # a start and a size

# A complete copy of up to this size is kept in memory.
_SMALL_UP_TO = 64 * 2**20
# The most that `load` keeps in memory, where the disk may not hold it.
_MOST_IN_MEMORY = 2**30
# A copy makes no request that would notice a change, so a few objects are looked up in turn.
_LOOK_UP_SECONDS, _LOOK_UPS_AT_ONCE = 2.0, 4


class Piece:
    """Bytes that were requested. They are fetched and kept only while this object is referenced."""

    __slots__ = ("__weakref__", "parts", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        # Each request, with the start and the stop of this piece's bytes in its answer.
        self.parts: list[tuple[fetching.Request, int, int]] = []

    def content(self) -> bytes:
        return b"".join([request.result()[start:stop] for request, start, stop in self.parts])


def wait(pieces: Sequence[Piece], timeout: float | None = None) -> bool:
    """Whether all have arrived. Raises the first failure."""
    return fetching.wait({part[0] for piece in pieces for part in piece.parts}, timeout)


class RemoteBytes:
    """The joined extents. It keeps its `data.cache_limit`, also when it is pickled."""

    def __init__(self, extents: Sequence[Extent], limit: int | None) -> None:
        self._layout, self._limit = Layout(extents), limit
        self.size = self._layout.size
        self.in_memory: bytes | None = None
        self.why_in_place = ""
        if dry_run.current():
            self._limit, self.why_in_place = 0, "this is only a check"
        self.objects = list({x.file.path: x.file for x in extents}.values())
        self._coming: weakref.WeakValueDictionary[Range, Piece] = weakref.WeakValueDictionary()
        self._copy: PartialCopy | None = None
        self._deciding = threading.Lock()
        self._has_looked_for_copy = False
        self._look_up: Future[object] | None = None
        self._looked_up_at, self._next_object = time.monotonic(), 0
        self._has_warned = False

    @property
    def name(self) -> str:
        more = f" and {len(self.objects) - 1:,} more" if len(self.objects) > 1 else ""
        return self.objects[0].path + more

    def expect(self, ranges: Sequence[Range]) -> list[Piece]:
        """Begin to fetch what is not on this machine. Keep the result until the bytes are read."""
        copy = self._existing_copy()
        if self.in_memory is not None or (copy and copy.is_complete):
            return []
        return list(self._request([x for x in ranges if not (copy and copy.has(*x))]).values())

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        if self.in_memory is not None:
            return [self.in_memory[start : start + size] for start, size in ranges]
        copy = self._existing_copy()
        found = {x: copy.read(*x) for x in ranges if x not in self._coming} if copy else {}
        pieces = self._request([x for x in ranges if found.get(x) is None])
        try:
            wait(list(pieces.values()))
        except BaseException:
            self.forget()
            raise
        return [found.get(x) or pieces[x].content() for x in ranges]

    def forget(self) -> None:
        """Drop the pending requests. Call it after a failure, whose traceback keeps them alive."""
        self._coming = weakref.WeakValueDictionary()

    def plan_copy(self, optional: bool = True) -> int | None:
        """Make room for a copy. Returns the bytes that it lacks, or None if there will be none."""
        with self._deciding:
            if self._copy is None and not (self.why_in_place and optional):
                what, extents_of = self.name, self._layout.extents_of
                try:
                    copy = PartialCopy(
                        self._entry, self.size, self._limit, optional, extents_of, what
                    )
                except cache.NoRoom as reason:
                    self.why_in_place = str(reason)
                except OSError as error:
                    self.why_in_place = f"{cache.folder()} cannot be written ({error.strerror})"
                else:
                    self._copy, self.why_in_place = copy, ""
                    weakref.finalize(self, copy.pause)
        return self._copy.bytes_missing() if self._copy else None

    def keep_copying(self) -> None:
        """Let the planned copy go on in the background. It is cheap to call again."""
        if self._copy:
            self._copy.go_on()
            self._keep_if_small()

    def pause_copy(self) -> None:
        if self._copy:
            self._copy.pause()

    def copy_now(self) -> bool:
        """Finish the copy now, if it fits. Returns whether all bytes are on this machine."""
        if self.in_memory is not None:
            return True
        self.plan_copy()
        is_copied = self._copy is not None and self._copy.finish()
        self._keep_if_small()
        return is_copied

    def load(self) -> bytes | mmap.mmap:
        """All the bytes: a memory map of the checked copy, or else in memory."""
        dry_run.require_small(self.name, self.size)
        if (
            self.in_memory is None
            and self.plan_copy(optional=False) != 0
            and self.size > _SMALL_UP_TO
        ):
            log.info(f"fetching the index {self.name} ({messages.size(self.size)})")
        if self.in_memory is None and self._copy:
            self._copy.find_damage()
        if self.copy_now() and self._copy and self.in_memory is None:
            with files.reading(self._copy.path), open(self._copy.path, "rb") as file:
                return mmap.mmap(file.fileno(), self.size, prot=mmap.PROT_READ)
        if self.in_memory is None:
            if self.size > _MOST_IN_MEMORY:
                raise Refused(
                    f"{self.name} ({messages.size(self.size)}) is an index that must be on this "
                    "machine. It is too large for memory, and is not copied, because "
                    f"{self.why_in_place or 'the disk is full'}. Raise data.cache_limit to that "
                    "size or more, or use data.packing: windows, which needs no index."
                )
            self.in_memory = b"".join(ranged.read(self._layout.extents))
        return self.in_memory

    def require_unchanged(self) -> None:
        """Raises `Refused` if a look-up has found a change. It never waits for one."""
        if self._look_up:
            if not self._look_up.done():
                return
            self._look_up.result()
        if time.monotonic() - self._looked_up_at >= _LOOK_UP_SECONDS:
            self._looked_up_at = time.monotonic()
            objects = self.objects[self._next_object : self._next_object + _LOOK_UPS_AT_ONCE]
            self._next_object = (self._next_object + len(objects)) % len(self.objects)
            self._look_up = background.start("look-up", lambda: self._compare(objects))

    def _compare(self, objects: list[File]) -> None:
        for listed in objects:
            try:
                now = files.find(listed.path)
            except ReadFailed as error:  # What has been copied is as good as before.
                if not self._has_warned:
                    log.warning(f"Could not check that the data is unchanged. {error}")
                self._has_warned = True
                return
            if now is None or (now.generation, now.size) != (listed.generation, listed.size):
                raise changed(listed, "was replaced" if now else "was deleted")

    def _request(self, ranges: Sequence[Range]) -> dict[Range, Piece]:
        """Ranges that touch or overlap share a request."""
        pieces, cuts, most = {}, [], fetching.PART_BYTES
        for wanted in ranges:
            if (piece := self._coming.get(wanted)) is None and wanted not in pieces:
                piece = Piece(wanted[1])
                for number, start, stop in self._layout.cut(*wanted):
                    for at in range(start, stop, most):
                        cuts.append((number, at, min(at + most, stop), piece))
            if piece is not None:
                pieces[wanted] = piece
        cuts.sort(key=lambda cut: cut[1])
        runs: list[list[int]] = []  # the extent's number, a start and a stop
        run_of_cut = []
        for number, start, stop, _ in cuts:
            last = runs[-1] if runs else None
            if last and last[0] == number and start <= last[2] and stop - last[1] <= most:
                last[2] = max(last[2], stop)
            else:
                runs.append([number, start, stop])
            run_of_cut.append(len(runs) - 1)
        requests = fetching.submit([self._layout.extent(*run) for run in runs])
        for (_, start, stop, owner), run in zip(cuts, run_of_cut, strict=True):
            owner.parts.append((requests[run], start - runs[run][1], stop - runs[run][1]))
        self._coming.update(pieces)  # Only now, since other threads read too.
        return pieces

    def _existing_copy(self) -> PartialCopy | None:
        """The local copy, if one exists. A command that only inspects the data starts none."""
        if not self._has_looked_for_copy:
            self._has_looked_for_copy = True
            if self._limit != 0 and os.path.isdir(cache.folder() / self._entry):
                self.plan_copy()
        return self._copy

    def _keep_if_small(self) -> None:
        copy = self._copy
        if self.in_memory is None and self.size <= _SMALL_UP_TO and copy and copy.is_complete:
            self.in_memory = copy.read(0, self.size)

    @functools.cached_property
    def _entry(self) -> str:
        digest = hashlib.sha256(b"pages, version 1")
        for file, start, size in self._layout.extents:
            known_by = (file.path, file.generation, file.size, file.crc32c, start, size)
            digest.update(ascii(known_by).encode())
        return digest.hexdigest()[:32]

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteBytes, (self._layout.extents, self._limit)
