"""Requests to a cloud's metadata server.

They use `http.client`, which knows no proxy and follows no redirect. Through a proxy they would
reach the metadata server of the proxy's machine.
"""

import contextlib
import http.client
import json
import os
import time
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass

from jaxresume.errors import Refused
from jaxresume.run.control.notices.source import NoAnswer
from jaxresume.storage.documents import Document

POLL_SECONDS = 1.0
TIMEOUT_SECONDS = 5.0
_MOST_BYTES = 2**20


@dataclass(frozen=True)
class Reply:
    url: str
    status: int
    headers: http.client.HTTPMessage
    body: str

    def text(self) -> str:
        if self.status != http.HTTPStatus.OK:
            raise NoAnswer(f"{self.url} answered with status {self.status}")
        return self.body.strip()

    def document(self) -> Document:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.text()), dict):
                return found
        raise self.not_understood()

    def not_understood(self) -> NoAnswer:
        return NoAnswer(f"{self.url} gave an answer that is not understood: {self.body[:80]!r}")


class Server:
    def __init__(self, variable: str, default: str) -> None:
        """`variable` is the one with which the cloud's own SDKs are given another address."""
        address = os.environ.get(variable, "").strip() or default
        try:
            url = urllib.parse.urlsplit(address if "://" in address else f"http://{address}")
            host, self._port = url.hostname, url.port or http.client.HTTP_PORT
        except ValueError:
            host = None
        if not host or url.scheme != "http":
            raise Refused(
                f"{variable} must be the address of a metadata server, such as {default}, not "
                f"{address!r}. Correct it, or unset it."
            )
        self._host, self._root = host, url.path.rstrip("/")
        self._origin = f"http://{url.netloc}"

    def ask(
        self,
        path: str,
        headers: Mapping[str, str],
        method: str = "GET",
        timeout: float = TIMEOUT_SECONDS,
    ) -> Reply:
        url = self._origin + self._root + path.partition("?")[0]
        deadline, body = time.monotonic() + timeout, b""
        try:
            connection = http.client.HTTPConnection(self._host, self._port, timeout=timeout)
            with contextlib.closing(connection):
                connection.request(method, self._root + path, headers=headers)
                with connection.getresponse() as response:
                    while piece := response.read1(_MOST_BYTES):
                        body += piece
                        if len(body) > _MOST_BYTES or time.monotonic() > deadline:
                            raise NoAnswer(f"{url} gave an answer that does not end")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise NoAnswer(f"{url} did not answer ({error!r})") from error
        return Reply(url, response.status, response.headers, body.decode(errors="replace"))
