"""What jaxresume needs of a place that keeps files. `stores.store_for` picks one for a path."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from etils.epath import Path as Path

PathLike = str | os.PathLike[str]
# What tells the versions of an object apart: a number in Cloud Storage, the ETag in S3.
Generation = int | str


@dataclass(frozen=True)
class File:
    """A file as it was found. In a bucket, other content has another generation."""

    path: str
    size: int
    generation: Generation = 0
    crc32c: str | None = None
    age: float | None = None  # seconds since it was written, by the store's clock alone

    @property
    def checksum(self) -> str | None:
        """The CRC32C or the ETag. An ETag may differ between two uploads of the same bytes."""
        return self.crc32c or (self.generation if isinstance(self.generation, str) else None)


@dataclass(frozen=True)
class Limits:
    timeout: float = 30.0  # of one try
    retry_timeout: float | None = None  # of all further tries


@dataclass(frozen=True)
class Retries:
    """How TensorStore, which has a client of its own, tries a store's failed requests again."""

    resource: str  # the key that sets them in a TensorStore context
    metric: str  # the name under which TensorStore counts them
    seconds: float  # how long they may go on


@dataclass(frozen=True)
class Version:
    """One version of a lease. Every write makes a new one."""

    name: Generation
    content: bytes
    age: float | None  # seconds since it was written


class LeasePlace(Protocol):
    """Holds a lease, and replaces it only if it is still the version that the caller saw."""

    path: Path
    has_one_clock: bool

    def read(self, limits: Limits) -> Version | None: ...
    def replace(self, old: Version | None, content: bytes, limits: Limits) -> bool: ...
    def delete(self, old: Version, limits: Limits) -> None: ...

    def require_one_winner(self, content: bytes, limits: Limits) -> None:
        """Refuse a server that would let two writers take the lease. `content` is the caller's."""


class Growing(Protocol):
    """A new file that grows at its end. What is added is durable after the next `sync`."""

    def add(self, content: bytes) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Store(Protocol):
    """A disk or a bucket. Its methods raise `OSError`.

    If `files` has a function of the same name, call that. It documents the method, and turns the
    error into `ReadFailed` or `SaveFailed`.
    """

    renames: bool  # `move` is one atomic step, so a rename can commit a folder.
    appends: bool  # What is added to a `Growing` file reaches the store at once.
    poll_seconds: float  # How often it is cheap enough to list a folder.

    def find(self, path: PathLike) -> File | None: ...
    def exists(self, path: Path) -> bool: ...
    def names(self, folder: Path) -> list[str]: ...
    def folders(self, folder: Path) -> list[str]: ...
    def sizes(self, folder: Path) -> dict[str, int]: ...
    def read(self, path: Path) -> bytes | None: ...
    def read_part(self, file: File, start: int, count: int) -> bytes: ...
    def write(self, path: Path, content: bytes) -> None: ...
    def grow(self, path: Path) -> Growing: ...
    def make_folder(self, folder: Path, parents: bool) -> None: ...
    def move(self, source: Path, target: Path) -> None: ...
    def remove(self, path: Path) -> None: ...
    def sync_below(self, folder: Path) -> None: ...
    def free_space(self, folder: Path) -> int | None: ...
    def lease_place(self, directory: Path) -> LeasePlace: ...

    def open(self, path: Path) -> BinaryIO:
        """A file to read and to seek in. It may be held in memory as a whole."""

    def literal(self, path: Path) -> Path:
        """The same path, for Orbax, which calls its methods to reach the files.

        Its `glob` takes no part of the path itself for a pattern.
        """

    def kvstore(self, path: PathLike) -> dict[str, Any] | None:
        """TensorStore's spec for `path`. None if Orbax knows this store, and makes the spec."""

    def limit_libraries(self) -> Retries | None:
        """Make the requests of Orbax and TensorStore time out, for the whole process.

        None if they make no requests here. It is cheap to call again.
        """

    def copy(self, source: Path, target: Path, last: Collection[str] = ()) -> None:
        """Copy a file, or a folder with the names in `last` after all the others."""

    def drop_from_memory(self, folder: Path) -> None:
        """Let this machine reuse the memory in which it caches these files. It never fails."""

    def remove_hidden_folders(self, folder: Path) -> None:
        """Delete empty folders here that `names` does not show. Never deletes a file."""

    def warn_of_settings(self, folder: Path) -> None:
        """Log what makes this a costly or unsafe place for a run's folder of checkpoints."""
