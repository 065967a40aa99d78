"""A mock of a bucket that computes its bytes, so that it can hold terabytes.

It speaks as much of S3 and of Cloud Storage's JSON API as a reader of data needs. Each bucket's
name says what it holds: `n4000-s250000000` has 4,000 objects of 250 MB, `00000.bin` and so on, with
uint16 tokens. `/counts` gives the ranged requests and their bytes so far.

    python computed_bucket.py SECONDS_TO_ADD    # prints its port, and serves until its input closes
"""

import asyncio
import json
import random
import re
import sys
import threading
import urllib.parse

# The joined objects repeat this many tokens. It is prime, so records hardly ever are the same.
PERIOD = 1_000_003
_TOKENS = random.Random(0).randbytes(2 * PERIOD)
_REPEATED = memoryview(_TOKENS * 10)
_PAGE = 1000
_TIME = "2026-01-01T00:00:00.000Z"
_RANGE = re.compile(r"\r\nrange: bytes=(\d+)-(\d+)", re.IGNORECASE)
_TARGET = re.compile(r"(/download)?(/storage/v1/b)?/n(\d+)-s(\d+)[^/]*(?:/o(?=/|$))?/?(.*)")


def content(start, size):
    """These bytes of the joined objects: at most 16 MiB."""
    return _REPEATED[start % len(_TOKENS) :][:size]


def environment(port):
    """What makes both providers' clients talk to the mock, and look for no credentials."""
    address = f"http://127.0.0.1:{port}"
    return {
        "STORAGE_EMULATOR_HOST": address,
        "AWS_ENDPOINT_URL": address,
        "AWS_ACCESS_KEY_ID": "mock",
        "AWS_SECRET_ACCESS_KEY": "mock",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


class Mock:
    def __init__(self, delay=0.0):
        self.delay, self.requests, self.bytes = delay, 0, 0
        self._loop = asyncio.new_event_loop()
        start = self._loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=4096)
        self._server = self._loop.run_until_complete(start)
        self.port = self._server.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def answer(self, head):
        """From a request to the status, the headers and the body of its answer."""
        method, target, _ = head.split(" ", 2)
        path, _, query = target.partition("?")
        if path == "/counts":
            return 200, {}, json.dumps([self.requests, self.bytes]).encode()
        if not (match := _TARGET.fullmatch(path)):
            return 404, {}, b""
        is_google, count, size, key = match[2], int(match[3]), int(match[4]), match[5]
        if not key:
            listing = _google_listing if is_google else _s3_listing
            return 200, {}, listing(count, size, dict(urllib.parse.parse_qsl(query))).encode()
        if not (key.endswith(".bin") and key[:-4].isdecimal() and int(key[:-4]) < count):
            return 404, {}, b""
        headers = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if method == "HEAD":
            return 200, {**headers, "Content-Length": size}, b""
        if not (wanted := _RANGE.search(head)):
            return 200, {}, json.dumps(_google_object(key, size)).encode()
        first, last = int(wanted[1]), min(int(wanted[2]), size - 1)
        self.requests, self.bytes = self.requests + 1, self.bytes + last + 1 - first
        headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        return 206, headers, content(int(key[:-4]) * size + first, last + 1 - first)


class _Connection(asyncio.Protocol):
    def __init__(self, mock):
        self._mock, self._unread = mock, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        *heads, self._unread = (self._unread + data).split(b"\r\n\r\n")
        for head in heads:
            if answer := self._mock.answer(head.decode()):
                asyncio.get_running_loop().call_later(self._mock.delay, self._send, *answer)

    def _send(self, status, headers, body):
        headers = {"Content-Length": len(body), **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        if not self._transport.is_closing():
            self._transport.write(f"HTTP/1.1 {status} Mock\r\n{lines}\r\n".encode() + body)
        if headers.get("Connection") == "close":
            self._transport.close()


def _page(count, prefix, token):
    names = [name for number in range(count) if (name := f"{number:05}.bin").startswith(prefix)]
    first = int(token or 0)
    return names[first : first + _PAGE], first + _PAGE if first + _PAGE < len(names) else None


def _google_object(name, size):
    return {"name": name, "size": str(size), "generation": "1", "updated": _TIME}


def _google_listing(count, size, query):
    names, more = _page(count, query.get("prefix", ""), query.get("pageToken"))
    items = {"items": [_google_object(name, size) for name in names]}
    return json.dumps(items | ({"nextPageToken": str(more)} if more else {}))


def _s3_listing(count, size, query):
    names, more = _page(count, query.get("prefix", ""), query.get("continuation-token"))
    rest = f'<Size>{size}</Size><ETag>"1"</ETag><LastModified>{_TIME}</LastModified>'
    parts = [f"<Contents><Key>{name}</Key>{rest}</Contents>" for name in names]
    parts.append(f"<IsTruncated>{str(bool(more)).lower()}</IsTruncated>")
    if more:
        parts.append(f"<NextContinuationToken>{more}</NextContinuationToken>")
    return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"


if __name__ == "__main__":
    print(Mock(float(sys.argv[1])).port, flush=True)
    sys.stdin.read()
