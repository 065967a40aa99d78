"""Mocks of the clouds' metadata servers on 127.0.0.1, written from their documentation.

Use them only inside the `loopback_only` namespace.
"""

import contextlib
import email.utils
import http.server
import json
import socket
import threading
import time
import urllib.parse
import uuid

VARIABLES = {
    "gce": "GCE_METADATA_HOST",
    "aws": "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "azure": "AZURE_POD_IDENTITY_AUTHORITY_HOST",
}


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


class Cloud:
    """`fault` takes the place of every answer: bytes to send as they are, or "hang" or "drip"."""

    def __init__(self):
        assert is_isolated()
        self.requests, self.fault = [], None
        self.changed, self._closed = threading.Condition(), threading.Event()
        cloud = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(OSError):  # The client has given up.
                    cloud._serve(self)

            do_PUT = do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.address = f"127.0.0.1:{self._server.server_port}"

    @property
    def env(self):
        return {VARIABLES[self.name]: "http://" * (self.name != "gce") + self.address}

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def wait_for_requests(self, count):
        """Until so many more have come."""
        with self.changed:
            total = len(self.requests) + count
            assert self.changed.wait_for(lambda: len(self.requests) >= total, 60)

    def _serve(self, request):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        with self.changed:
            self.requests.append((request.command, url.path, query))
            self.changed.notify_all()
        if (fault := self.fault) == "hang":
            self._closed.wait()
        elif fault == "drip":
            request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while not self._closed.wait(0.01):
                request.wfile.write(b" ")
        elif fault is not None:
            request.wfile.write(fault)
        else:
            status, body, headers = self.answer(request.command, url.path, query, request.headers)
            request.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                request.send_header(name, value)
            request.end_headers()
            request.wfile.write(body.encode())


class Gce(Cloud):
    name = "gce"

    def __init__(self):
        self._values = {"preempted": ("FALSE", "1"), "maintenance-event": ("NONE", "2")}
        super().__init__()

    def set(self, key, value):
        with self.changed:
            self._values[key] = (value, uuid.uuid4().hex)
            self.changed.notify_all()

    def preempt(self):
        self.set("preempted", "TRUE")

    def answer(self, method, path, query, headers):
        key = path.removeprefix("/computeMetadata/v1/instance/")
        if headers["Metadata-Flavor"] != "Google" or headers["X-Forwarded-For"]:
            return 403, "Forbidden", {}
        if method != "GET" or key not in self._values:
            return 404, "Not Found", {}
        with self.changed:
            if query.get("wait_for_change") == "true":
                known = query.get("last_etag", self._values[key][1])
                timeout = int(query.get("timeout_sec", 3600))
                self.changed.wait_for(lambda: self._values[key][1] != known, timeout)
            value, etag = self._values[key]
        return 200, value, {"ETag": etag, "Metadata-Flavor": "Google"}


class Aws(Cloud):
    """It requires IMDSv2, and always recommends a rebalance."""

    name = "aws"

    def __init__(self):
        self.tokens, self.action, self.longest_token, self.refusals = {}, None, 21600, 0
        super().__init__()

    def preempt(self):
        self.action = "terminate"

    def answer(self, method, path, query, headers):
        life = "X-aws-ec2-metadata-token-ttl-seconds"
        if path == "/latest/api/token":
            if method != "PUT" or not 1 <= int(headers[life] or 0) <= 21600:
                return 400, "Bad Request", {}
            token, seconds = uuid.uuid4().hex, min(int(headers[life]), self.longest_token)
            self.tokens[token] = time.monotonic() + seconds
            return 200, token, {life: seconds}
        if self.tokens.get(headers["X-aws-ec2-metadata-token"], 0) < time.monotonic():
            self.refusals += 1
            return 401, "", {}
        if path == "/latest/meta-data/events/recommendations/rebalance":
            return 200, json.dumps({"noticeTime": "2026-01-05T08:20:00Z"}), {}
        if path == "/latest/meta-data/spot/instance-action" and self.action:
            return 200, json.dumps({"action": self.action, "time": "2026-01-05T08:22:00Z"}), {}
        return 404, "Not Found", {}


class Azure(Cloud):
    name = "azure"

    def __init__(self):
        self.events = []
        super().__init__()

    def schedule(self, kind, seconds=30, machines=("trainers_1",)):
        """With no `seconds`, the event has started."""
        begins = email.utils.formatdate(time.time() + seconds, usegmt=True) if seconds else ""
        event = {
            "EventId": str(uuid.uuid4()),
            "EventType": kind,
            "ResourceType": "VirtualMachine",
            "Resources": list(machines),
            "EventStatus": "Scheduled" if seconds else "Started",
            "NotBefore": begins,
            "EventSource": "Platform",
            "DurationInSeconds": -1,
        }
        self.events = [*self.events, event]

    def preempt(self):
        self.schedule("Preempt")

    def answer(self, method, path, query, headers):
        if headers["Metadata"] != "true" or "api-version" not in query or method != "GET":
            return 400, json.dumps({"error": "Bad request"}), {}
        if path == "/metadata/instance/compute/name" and query.get("format") == "text":
            return 200, "trainers_1", {}
        if path == "/metadata/scheduledevents":
            events = self.events
            return 200, json.dumps({"DocumentIncarnation": len(events), "Events": events}), {}
        return 404, json.dumps({"error": "Not found"}), {}


CLOUDS = {cloud.name: cloud for cloud in (Gce, Aws, Azure)}
