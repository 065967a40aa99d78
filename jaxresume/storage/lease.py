"""One writer to a folder that has no file locks: a lease, which its holder keeps renewing.

Every write names the version that it replaces, so only one of two competing writes succeeds. Each
process measures only durations, on its own clock. A new process takes over a lease that it has seen
unchanged for a whole term. The holder trusts its lease for half a term after it sent the last
renewal. Nobody waits for a holder that is known to be dead, or to have ended.
"""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from jaxresume import messages
from jaxresume.errors import Error, Refused, SaveFailed
from jaxresume.messages import log
from jaxresume.storage import documents, files, guards, holders
from jaxresume.storage.lease_places import OnDisk
from jaxresume.storage.store import LeasePlace, Limits, Path, Version

TERM_SECONDS = 20.0
_RENEWALS_IN_A_TERM = 5
# A lease that the store itself finds this much older than its term is not waited for.
_LONG_DEAD_SECONDS = 60.0

# Given a lease's token, whether its holder has recorded that it will write nothing more.
HasEnded = Callable[[str], bool]


@dataclass(frozen=True)
class _StoredLease:
    stored: Version
    holder: str
    token: str
    term: float
    has_died: bool = False

    def overdue(self, by: float = 0.0) -> bool:
        return self.stored.age is not None and self.stored.age > self.term + by


class InUse(Refused):
    """Another process is the writer."""


def in_use(directory: Path, holder: str) -> InUse:
    return InUse(
        f"The run {directory} is in use by {holder}. "
        "Wait for it to end, stop it, or choose another run directory."
    )


class Lease:
    """The constructor takes the lease. It raises `InUse`, or an `OSError` if it cannot write."""

    def __init__(self, directory: Path, holder: str, has_ended: HasEnded | None = None) -> None:
        self._place = files.store_for(directory).lease_place(directory)
        self.token, self._term = uuid.uuid4().hex, TERM_SECONDS
        self._path, self._folder = self._place.path, f"{guards.full_name(directory)}/"
        fields = {"holder": holder, "token": self.token, "seconds": self._term}
        fields |= holders.describe_self()
        self._fields, self._writes = {"format": documents.FORMAT, **fields}, 0
        # One connection that hangs must not use up the term.
        self._limits = Limits(timeout=max(2.0, self._term / 4), retry_timeout=self._term)
        self._renewed = (-float("inf"), -float("inf"))
        self._lost: str | None = None
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._pid = os.getpid()
        self._acquire(has_ended)
        guards.active.append(self._guard)
        self._thread = threading.Thread(target=self._keep, name="jaxresume-lease", daemon=True)
        self._thread.start()
        try:
            with self._renewing:
                self._place.require_one_winner(self._content(), self._limits)
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        if not self._lost and not self._is_fresh():
            with self._renewing:
                if not self._lost and not self._is_fresh():
                    self._renew_or_give_up()
        if self._lost:
            raise SaveFailed(
                f"This process has lost its lease on {self._path.parent}: {self._lost}. "
                "It saves and deletes nothing more there."
            )

    def confirm(self) -> None:
        """Like `check`, but it asks the store, and so does not depend on any clock."""
        self.check()
        with self._renewing, files.writing(self._path):
            self._note_a_loss(_read(self._place, self._limits))
        self.check()

    def release(self) -> None:
        if self._released.is_set() or os.getpid() != self._pid:
            return
        self._released.set()
        self._thread.join()
        self._lost = self._lost or "it was released"
        guards.active.remove(self._guard)
        limits = Limits(self._limits.timeout, retry_timeout=self._term / 4)
        try:
            seen = _read(self._place, limits)
            if seen and seen.token == self.token:
                self._place.delete(seen.stored, limits)
        except (OSError, Error) as error:
            log.warning(f"The next start will wait for the lease, which was not released: {error}")

    def _acquire(self, has_ended: HasEnded | None) -> None:
        seen = _read(self._place, self._limits)
        long_dead = seen and self._place.has_one_clock and seen.overdue(by=_LONG_DEAD_SECONDS)
        if seen and not (seen.has_died or long_dead or (has_ended and has_ended(seen.token))):
            seen = self._wait_out(seen)
        while not self._write_over(seen):
            before, seen = seen, _read(self._place, self._limits)
            if seen and seen.token != self.token and not _same(seen, before):
                raise in_use(self._path.parent, seen.holder)

    def _wait_out(self, first: _StoredLease) -> _StoredLease | None:
        log.info(
            f"waiting up to {messages.duration(first.term)} to see whether {first.holder} "
            f"is still alive: it holds the lease on {self._path.parent}"
        )
        deadline = time.monotonic() + first.term
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 1.0, first.term / 10))
            seen = _read(self._place, self._limits)
            if seen is None or seen.has_died:  # A process that is killed takes a moment to end.
                return seen
            if not _same(seen, first):
                raise in_use(self._path.parent, seen.holder)
        log.info("the lease was not renewed; taking over")
        return first

    def _write_over(self, seen: _StoredLease | None) -> bool:
        sent = (time.monotonic(), time.time())
        self._writes += 1
        if not self._place.replace(seen.stored if seen else None, self._content(), self._limits):
            return False
        self._renewed = sent
        return True

    def _content(self) -> bytes:
        # In S3 the version follows the content, so a renewal with the same bytes would go unseen.
        count = {} if isinstance(self._place, OnDisk) else {"writes": self._writes}
        return json.dumps(self._fields | count).encode() + b"\n"

    def _is_fresh(self) -> bool:
        # Both clocks: the monotonic one stops during a suspend, and the wall clock can be set back.
        steady, wall = self._renewed
        return max(time.monotonic() - steady, time.time() - wall) < self._term / 2

    def _renew(self) -> None:
        """Write the lease again, unless another process has taken it."""
        # Only the token proves a loss. A conflict may be with our own write, whose reply was lost.
        while True:
            seen = _read(self._place, self._limits)
            self._note_a_loss(seen)
            if self._lost or self._write_over(seen):
                return

    def _note_a_loss(self, seen: _StoredLease | None) -> None:
        if seen is None:
            self._lost = "another writer has come and gone, or the run was deleted"
        elif seen.token != self.token:
            self._lost = f"{seen.holder}, has taken the run over"

    def _renew_or_give_up(self) -> None:
        try:
            for _ in range(3):  # A renewal that was slow proves nothing about the present.
                self._renew()
                if self._lost or self._is_fresh():
                    return
            cause = "the storage answers too slowly"
        except OSError as error:
            cause = error.strerror or str(error)
        self._lost = f"it could not be renewed in time ({cause}), so another may hold it"

    def _keep(self) -> None:
        while not self._lost and not self._released.wait(self._term / _RENEWALS_IN_A_TERM):
            # If the failure lasts, `check` meets it too once the lease is stale, and reports it.
            with self._renewing, contextlib.suppress(OSError, Error):
                self._renew()

    def _guard(self, path: str) -> None:
        is_protected = path.startswith(self._folder) and path != guards.full_name(self._path)
        if is_protected and os.getpid() == self._pid:
            self.check()


def holder(directory: Path) -> str | None:
    place = files.store_for(directory).lease_place(directory)
    with files.reading(place.path):
        seen = _read(place, Limits())
    return None if seen is None or seen.has_died or seen.overdue() else seen.holder


def is_on_disk(directory: Path) -> bool:
    """Whether a process holds a lease on this local folder, or has left one behind."""
    return os.path.isdir(OnDisk(directory).path / "held")


def _same(seen: _StoredLease, other: _StoredLease | None) -> bool:
    return other is not None and seen.stored.name == other.stored.name


def _read(place: LeasePlace, limits: Limits) -> _StoredLease | None:
    if (stored := place.read(limits)) is None:
        return None
    try:
        fields = documents.parse(stored.content, place.path)
        term, has_died = float(fields["seconds"]), holders.has_died(fields)
        return _StoredLease(stored, fields["holder"], fields["token"], term, has_died)
    except (documents.Malformed, KeyError, TypeError, ValueError):
        return _StoredLease(stored, "an unknown process", "", TERM_SECONDS)
