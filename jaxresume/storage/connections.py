"""GET requests over HTTP/1.1, on connections that are kept open.

Reading in place makes thousands of requests a second, under the same interpreter lock as the
training loop. With aiohttp in place of this, a record took twice the processor time.
"""

import asyncio
import base64
import collections
import functools
import os
import ssl
import time
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import certifi

from jaxresume.storage.range_client import share_of_descriptors

# Servers and routers drop a connection that is idle, some of them in silence.
_IDLE_SECONDS = 5.0
_BUFFER_BYTES = 2**20


class Head(NamedTuple):
    status: int
    reason: str
    headers: dict[str, str]  # by names in lower case
    keeps_open: bool


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Connections:
    """A pool of connections to `endpoint`, through the proxy that the environment names for it."""

    _open_in_all: ClassVar[set[_Connection]] = set()

    def __init__(self, endpoint: str, ca_bundle: str | None) -> None:
        self._url = url = urllib.parse.urlsplit(endpoint)
        self._trust = functools.partial(_trust, ca_bundle)
        self._proxy = _proxy_for(url)
        self._idle: collections.deque[tuple[float, _Connection]] = collections.deque()
        self._most_open = share_of_descriptors(1 / 2, 2048)
        self._sweep: asyncio.TimerHandle | None = None
        # A proxy sees a plain request itself, and only passes on the bytes of an encrypted one.
        asks_proxy = self._proxy if url.scheme == "http" else None
        self._origin = f"http://{url.netloc}" if asks_proxy else ""
        self._common = f"Host: {host_of(endpoint)}\r\nUser-Agent: jaxresume\r\n"
        self._common += _proxy_login(asks_proxy) if asks_proxy else ""

    async def get(
        self, target: str, headers: str, check: Callable[[Head], None]
    ) -> tuple[Head, bytes]:
        """One request. Its failures are `OSError`s, and whatever `check` raises.

        Args:
            target: The path and the query, percent-encoded.
            headers: Lines that each end in CRLF.
            check: Sees the head of the answer before its body is read.
        """
        connection = self._take_idle() or await self._connect()
        try:
            request = f"GET {self._origin}{target} HTTP/1.1\r\n{self._common}{headers}\r\n"
            connection.writer.write(request.encode())
            check(head := await _read_head(connection.reader))
            body = await _read_body(connection.reader, head)
        except BaseException as error:
            self._drop(connection)
            if isinstance(error, asyncio.IncompleteReadError):
                raise ConnectionError("the connection ended before the answer did") from error
            raise
        if head.keeps_open and len(self._open_in_all) <= self._most_open:
            self._idle.append((time.monotonic(), connection))
            self._sweep = self._sweep or self._sweep_later()
        else:
            self._drop(connection)
        return head, body

    def close(self) -> None:
        while self._idle:
            self._drop(self._idle.pop()[1])

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()[1]
            if not (connection.reader.at_eof() or connection.writer.is_closing()):
                return connection
            self._drop(connection)
        return None

    async def _connect(self) -> _Connection:
        url, first = self._url, self._proxy or self._url
        streams = await asyncio.open_connection(
            first.hostname,
            _port_of(first),
            ssl=self._trust() if first.scheme == "https" else None,
            limit=_BUFFER_BYTES,
            happy_eyeballs_delay=0.25,
        )
        self._open_in_all.add(connection := _Connection(*streams))
        try:
            if self._proxy and url.scheme == "https":
                await self._open_tunnel(connection, self._proxy)
        except BaseException:
            self._drop(connection)
            raise
        return connection

    async def _open_tunnel(self, connection: _Connection, proxy: urllib.parse.SplitResult) -> None:
        place = self._url.netloc if self._url.port else f"{self._url.netloc}:443"
        request = f"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n{_proxy_login(proxy)}\r\n"
        connection.writer.write(request.encode())
        if (head := await _read_head(connection.reader)).status != 200:
            raise ConnectionError(f"the proxy answered HTTP {head.status}, {head.reason}")
        await connection.writer.start_tls(self._trust(), server_hostname=self._url.hostname)

    def _drop(self, connection: _Connection) -> None:
        self._open_in_all.discard(connection)
        connection.writer.transport.abort()

    def _sweep_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop_long_idle)

    def _drop_long_idle(self) -> None:
        while self._idle and time.monotonic() - self._idle[0][0] >= _IDLE_SECONDS:
            self._drop(self._idle.popleft()[1])
        self._sweep = self._sweep_later() if self._idle else None


def host_of(endpoint: str) -> str:
    """The value of the Host header."""
    url = urllib.parse.urlsplit(endpoint)
    return url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")


async def _read_head(reader: asyncio.StreamReader) -> Head:
    try:
        first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
        version, status, *reason = first.split(" ", 2)
        headers = {}
        for line in lines:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        keeps_open = version == "HTTP/1.1" and headers.get("connection", "").lower() != "close"
        head = Head(int(status), "".join(reason), headers, keeps_open)
    except asyncio.IncompleteReadError as error:
        raise ConnectionError("the connection ended with no answer") from error
    except (ValueError, asyncio.LimitOverrunError) as error:
        raise ConnectionError("the answer is not HTTP") from error
    return await _read_head(reader) if head.status < 200 else head


async def _read_body(reader: asyncio.StreamReader, head: Head) -> bytes:
    try:
        if "chunked" in head.headers.get("transfer-encoding", "").lower():
            chunks = []
            while size := int((await reader.readuntil(b"\r\n")).partition(b";")[0], 16):
                chunks.append((await reader.readexactly(size + 2))[:-2])
            while await reader.readuntil(b"\r\n") != b"\r\n":  # Trailers.
                pass
            return b"".join(chunks)
        if "content-length" in head.headers:
            return await reader.readexactly(int(head.headers["content-length"]))
    except (ValueError, asyncio.LimitOverrunError) as error:
        raise ConnectionError("the answer is not HTTP") from error
    return await reader.read()


@functools.cache
def _trust(ca_bundle: str | None) -> ssl.SSLContext:
    if ca_bundle and os.path.isdir(ca_bundle):
        return ssl.create_default_context(capath=ca_bundle)
    return ssl.create_default_context(cafile=ca_bundle or certifi.where())


def _port_of(url: urllib.parse.SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _proxy_for(url: urllib.parse.SplitResult) -> urllib.parse.SplitResult | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc):
        return None
    return urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_login(proxy: urllib.parse.SplitResult) -> str:
    if proxy.username is None:
        return ""
    login = urllib.parse.unquote(f"{proxy.username}:{proxy.password or ''}")
    return f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"
