"""Ranged reads from Cloud Storage. Google's own client has no asynchronous ones over HTTP."""

import asyncio
import errno
import functools
import json
import os
import urllib.parse

from google.auth.transport.requests import Request

from jaxresume.storage.connections import Connections
from jaxresume.storage.gcs import client
from jaxresume.storage.range_client import Extent, Retryable, in_thread
from jaxresume.storage.range_http import Refusal, get_range

_SIGN_IN_TIMEOUT_SECONDS = 10


class Client:
    """It takes the endpoint and the credentials from the client that lists the objects."""

    def __init__(self, bucket: str) -> None:
        google = client.connect()
        self._endpoint, self._credentials = str(google.api_endpoint), google._credentials
        ca_bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        self._connections = Connections(self._endpoint, ca_bundle)
        self._prefix = urllib.parse.urlsplit(self._endpoint).path.rstrip("/")
        self._headers: str | None = None
        self._signing_in = asyncio.Lock()
        self._rejected_token: object = None

    async def read(self, extent: Extent) -> bytes:
        headers = await self._signed_headers()
        target = self._prefix + _target(extent.file.path, extent.file.generation)
        answer = await get_range(self._connections, extent, target, headers, "x-goog-generation")
        if not isinstance(answer, Refusal):
            return answer
        if answer.status == 401 and self._credentials.token:
            if headers is self._headers:  # A token can be revoked before its time.
                self._headers, self._rejected_token = None, self._credentials.token
            raise Retryable(_cause(answer))
        if answer.is_retryable:
            raise Retryable(_cause(answer))
        raise OSError(errno.EIO, _cause(answer))

    def close(self) -> None:
        self._connections.close()

    async def _signed_headers(self) -> str:
        if self._headers is None or not self._credentials.valid:
            async with self._signing_in:
                if self._headers is None or not self._credentials.valid:
                    await in_thread(self._sign_in)
        assert self._headers is not None
        return self._headers

    def _sign_in(self) -> None:
        token = self._credentials.token
        if not self._credentials.valid or (token and token == self._rejected_token):
            transport = functools.partial(Request(), timeout=_SIGN_IN_TIMEOUT_SECONDS)
            client.request(self._endpoint, lambda: self._credentials.refresh(transport))
        # Without this, the store would unpack an object that was uploaded with gzip, and send all.
        headers = {"Accept-Encoding": "gzip"}
        self._credentials.apply(headers)
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())


def _cause(refusal: Refusal) -> str:
    try:
        said = json.loads(refusal.body)["error"]["message"]
    except (KeyError, TypeError, ValueError):
        said = refusal.reason
    return f"HTTP {refusal.status}, {str(said).rstrip('.')}"


@functools.lru_cache(maxsize=2**13)
def _target(path: str, generation: int | str) -> str:
    bucket, key = client.split(path)
    name = urllib.parse.quote(key, safe="")
    return f"/download/storage/v1/b/{bucket}/o/{name}?generation={generation}&alt=media"
