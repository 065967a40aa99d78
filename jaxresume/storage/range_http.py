"""A ranged request over HTTP, as far as it is the same for all providers."""

import errno
import functools
import ssl
from typing import NamedTuple

from jaxresume.storage.connections import Connections, Head
from jaxresume.storage.range_client import Extent, Retryable, changed, ignores_ranges


class Refusal(NamedTuple):
    """An answer that is not the bytes which were asked for."""

    status: int
    reason: str
    body: bytes

    @property
    def is_retryable(self) -> bool:
        return self.status in (408, 429) or (self.status >= 500 and self.status != 501)


async def get_range(
    connections: Connections, extent: Extent, target: str, headers: str, version_header: str
) -> bytes | Refusal:
    """Request the extent once.

    `target` or `headers` must name the generation. The answer names it in `version_header`.
    """
    headers += f"Range: bytes={extent.start}-{extent.start + extent.size - 1}\r\n"
    check = functools.partial(_require_asked_for, extent, version_header)
    try:
        head, body = await connections.get(target, headers, check)
    except ssl.SSLCertVerificationError as error:
        raise OSError(errno.EIO, str(error)) from error
    except OSError as error:
        raise Retryable(str(error)[:400] or type(error).__name__) from error
    return body if head.status in (200, 206) else Refusal(head.status, head.reason, body)


def _require_asked_for(extent: Extent, version_header: str, head: Head) -> None:
    """Refuse an answer for another version or range. Some servers ignore conditions or ranges."""
    file, start, size = extent
    if head.status in (404, 412, 416):
        raise changed(file)
    if head.status not in (200, 206):
        return
    version = head.headers.get(version_header)
    if version and version.removeprefix("W/").strip('"') != str(file.generation):
        raise changed(file, "was replaced")
    if head.status == 200:
        if size != file.size:
            raise ignores_ranges(file)
        return
    given, _, total = head.headers.get("content-range", "").partition("/")
    if total.isdecimal() and int(total) != file.size:
        raise changed(file, f"had {file.size} bytes and has {total}")
    if not given.startswith(f"bytes {start}-"):
        raise ignores_ranges(file)
