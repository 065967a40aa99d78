"""Ranged requests over HTTP, as far as they are the same for all providers."""

import errno
import functools
import os
import ssl
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
import certifi
from yarl import URL

from jaxresume.storage.range_client import Extent, MayPass, changed, ignores_ranges


class Refusal(NamedTuple):
    """An answer that is not the bytes which were asked for."""

    status: int
    reason: str
    body: bytes

    @property
    def may_pass(self) -> bool:
        return self.status in (408, 429) or (self.status >= 500 and self.status != 501)


class Connections:
    """To one endpoint. `version_header` is where its answers name the object's generation."""

    def __init__(self, endpoint: str, ca_bundle: str | None, version_header: str) -> None:
        self._version_header = version_header
        is_secure = endpoint.startswith("https:")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_trust(ca_bundle) if is_secure else True),
            timeout=aiohttp.ClientTimeout(),  # `fetching` times each try.
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            proxy=_proxy_for(endpoint),  # `trust_env` would look for it at each request.
        )

    async def get(self, extent: Extent, url: URL, headers: Mapping[str, str]) -> bytes | Refusal:
        """One try. `url` or `headers` must name the generation."""
        wanted = {**headers, "Range": f"bytes={extent.start}-{extent.start + extent.size - 1}"}
        try:
            async with self._session.get(url, headers=wanted, allow_redirects=False) as response:
                if response.status in (200, 206):
                    self._require_asked_for(extent, response)
                    return await response.read()
                if response.status in (404, 412, 416):
                    raise changed(extent.file)
                return Refusal(response.status, response.reason or "", await response.read())
        except aiohttp.ClientConnectorCertificateError as error:
            raise OSError(errno.EIO, str(error)) from error
        except (aiohttp.ClientError, ConnectionError) as error:
            raise MayPass(str(error)[:400] or type(error).__name__) from error

    async def close(self) -> None:
        await self._session.close()

    def _require_asked_for(self, extent: Extent, response: aiohttp.ClientResponse) -> None:
        """Before the body is read: some servers ignore conditions, and some ignore ranges."""
        file, start, size = extent
        version = response.headers.get(self._version_header)
        if version and version.removeprefix("W/").strip('"') != str(file.generation):
            raise changed(file, "was replaced")
        if response.status == 200:
            if size != file.size:
                raise ignores_ranges(file)
            return
        given, _, total = response.headers.get("Content-Range", "").partition("/")
        if total.isdecimal() and int(total) != file.size:
            raise changed(file, f"had {file.size} bytes and has {total}")
        if not given.startswith(f"bytes {start}-"):
            raise ignores_ranges(file)


@functools.cache
def _trust(ca_bundle: str | None) -> ssl.SSLContext:
    if ca_bundle and os.path.isdir(ca_bundle):
        return ssl.create_default_context(capath=ca_bundle)
    return ssl.create_default_context(cafile=ca_bundle or certifi.where())


def _proxy_for(endpoint: str) -> str | None:
    parts = urllib.parse.urlsplit(endpoint)
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
