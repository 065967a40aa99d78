"""Ranged reads from S3. botocore has no asynchronous ones."""

import asyncio
import errno
import functools
import hashlib
import hmac
import re
import time
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxresume.storage.connections import Connections, host_of
from jaxresume.storage.range_client import Extent, Retryable, in_thread
from jaxresume.storage.range_http import Refusal, get_range
from jaxresume.storage.s3 import account, client

# botocore renews temporary keys at least ten minutes before they expire.
_KEYS_SECONDS = 60
_EMPTY_BODY = hashlib.sha256().hexdigest()
_RETRYABLE_CODES = ("RequestTimeout", "SlowDown", "Throttling")
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")


@dataclass(frozen=True)
class Access:
    """Where a bucket's objects are, and what requests for them are signed with."""

    prefix: str  # of each object's URL
    region: str
    keys: account.Keys | None
    ca_bundle: str | None


class Client:
    """It takes the address, the region and the keys from the client that lists the objects."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._access: Access | None = None
        self._connections: Connections | None = None
        self._good_until = 0.0
        self._signing_in = asyncio.Lock()

    async def read(self, extent: Extent) -> bytes:
        if time.monotonic() >= self._good_until:
            await self._sign_in()
        access, connections = self._access, self._connections
        assert access is not None
        assert connections is not None
        target = _target(access.prefix, extent.file.path)
        headers = f'If-Match: "{extent.file.generation}"\r\nAccept-Encoding: identity\r\n'
        if access.keys:
            headers += _signer(access.prefix, access.region, access.keys, int(time.time()))(target)
        answer = await get_range(connections, extent, target, headers, "etag")
        if not isinstance(answer, Refusal):
            return answer
        code, said = (_element(name, answer.body) for name in ("Code", "Message"))
        cause = ", ".join(filter(None, [f"HTTP {answer.status}", code, said or answer.reason]))
        if code in _EXPIRED_CODES and access is self._access:
            self._good_until = 0.0
        if answer.is_retryable or code in (*_RETRYABLE_CODES, *_EXPIRED_CODES):
            raise Retryable(cause)
        raise OSError(errno.EIO, cause)

    def close(self) -> None:
        if self._connections:
            self._connections.close()

    async def _sign_in(self) -> None:
        async with self._signing_in:
            if time.monotonic() >= self._good_until:
                self._access = access = await in_thread(self._find_access)
                if self._connections is None:
                    self._connections = Connections(access.prefix, access.ca_bundle)
                self._good_until = time.monotonic() + _KEYS_SECONDS

    def _find_access(self) -> Access:
        user = account.current()

        def find(s3: Any) -> Access:
            style = (s3.meta.config.s3 or {}).get("addressing_style")
            prefix = _prefix(s3.meta.endpoint_url, self._bucket, style)
            keys = user.keys() if user.source else None
            return Access(prefix, s3.meta.region_name, keys, user.ca_bundle)

        return client.request(f"{client.SCHEME}{self._bucket}", find)


def _prefix(endpoint: str, bucket: str, style: str | None) -> str:
    """As botocore does it: the bucket goes into AWS's host names, and into other servers' paths."""
    is_aws = re.search(r"\.amazonaws\.com(\.cn)?$", urllib.parse.urlsplit(endpoint).netloc)
    # No certificate covers a name with more dots.
    if (style == "virtual" or (is_aws and style != "path")) and not set(bucket) & set("._"):
        return endpoint.rstrip("/").replace("://", f"://{bucket}.", 1) + "/"
    return f"{endpoint.rstrip('/')}/{bucket}/"


@functools.lru_cache(maxsize=8)
def _signer(prefix: str, region: str, keys: account.Keys, second: int) -> Callable[[str], str]:
    """From the path of a GET with no query to its headers under AWS's Signature Version 4."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    own = {"x-amz-content-sha256": _EMPTY_BODY, "x-amz-date": now}
    own |= {"x-amz-security-token": keys.token} if keys.token else {}
    signed = {"host": host_of(prefix), **own}
    names, lines = ";".join(signed), "".join(f"{name}:{x}\n" for name, x in signed.items())
    headers = "".join(f"{name}: {value}\r\n" for name, value in own.items())
    credential = f"Credential={keys.access_key}/{scope}, SignedHeaders={names}"
    key = f"AWS4{keys.secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    begun = hmac.new(key, f"AWS4-HMAC-SHA256\n{now}\n{scope}\n".encode(), "sha256")

    def sign(path: str) -> str:
        request, signature = f"GET\n{path}\n\n{lines}\n{names}\n{_EMPTY_BODY}", begun.copy()
        signature.update(hashlib.sha256(request.encode()).hexdigest().encode())
        value = f"AWS4-HMAC-SHA256 {credential}, Signature={signature.hexdigest()}"
        return f"{headers}Authorization: {value}\r\n"

    return sign


@functools.lru_cache(maxsize=2**13)
def _target(prefix: str, path: str) -> str:
    return urllib.parse.urlsplit(prefix).path + urllib.parse.quote(client.split(path)[1])


def _element(name: str, body: bytes) -> str:
    found = re.search(f"<{name}>(.*?)</{name}>", body.decode(errors="replace"))
    return found[1].rstrip(".") if found else ""
