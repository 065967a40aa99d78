"""What a provider's client for ranged reads offers, and how its failures are told apart."""

import asyncio
import errno
import resource
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar, cast

from jaxresume import background
from jaxresume.errors import Refused
from jaxresume.storage.store import File

T = TypeVar("T")


class Extent(NamedTuple):
    """`size` bytes of a file, from `start` on."""

    file: File
    start: int
    size: int

    @classmethod
    def of(cls, file: File) -> "Extent":
        return cls(file, 0, file.size)


class RangeClient(Protocol):
    """Reads from one bucket. It is made and used on the thread of `fetching`."""

    async def read(self, extent: Extent) -> bytes:
        """One try to read from the generation that was listed.

        Raises `Retryable` if another try can help, and otherwise `Refused` or an `OSError`.
        """

    def close(self) -> None: ...


class Retryable(OSError):
    """Throttling, a server's error or a broken connection."""

    def __init__(self, cause: str) -> None:
        super().__init__(errno.EIO, cause)


async def in_thread(function: Callable[[], T]) -> T:
    """Run a blocking call in a thread. Unlike `asyncio.to_thread`, it never delays the exit."""
    call = background.start("sign-in", function)
    return cast(T, await asyncio.shield(asyncio.wrap_future(call)))


def share_of_descriptors(share: float, most: int) -> int:
    """That share of the files that this process may have open."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return most if allowed < 0 else max(1, min(most, int(allowed * share)))


def changed(file: File, how: str = "was replaced or deleted") -> Refused:
    return Refused(
        f"The data file {file.path} has changed since it was opened: it {how}. Nothing of the new "
        "content has been used. Put the original back, and run the same command again."
    )


def ignores_ranges(file: File) -> Refused:
    return Refused(
        f"Cannot read {file.path} in pieces: the server answered a request for a range with other "
        "bytes. Use a server or proxy that honours the Range header, or copy the data to a disk."
    )
