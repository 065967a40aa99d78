"""The process behind an s3:// bucket: a real SeaweedFS, and in front of it faults on request.

The front passes each request on as it is, so SeaweedFS checks the signatures and preconditions.
"""

import contextlib
import ctypes
import email.utils
import functools
import http.client
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support.emulator import Faults, obey

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
PUBLIC = "public-"  # Anyone may read a bucket whose name starts so.

_SET_PARENT_DEATH_SIGNAL = 1
_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 503: "SlowDown"}


def find_weed():
    return shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin") or shutil.which("weed")


def _start_weed(folder):
    """On ports that the kernel picks, since SeaweedFS names Unix sockets in /tmp by its ports."""
    with contextlib.ExitStack() as held:
        free = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [one.getsockname()[1] for one in free]
    (folder / "ports").write_text(json.dumps(ports))
    roles = [f"{x}.port{y}" for x in ("s3", "master", "volume", "filer") for y in ("", ".grpc")]
    key = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    users = [
        {"name": "tester", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "anonymous", "actions": [f"Read:{PUBLIC}*", f"List:{PUBLIC}*"]},
    ]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    options = {
        **dict(zip(roles, ports, strict=True)),
        "ip": "127.0.0.1",
        "dir": folder,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 10_000,
        "volume.minFreeSpace": 0,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "users.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    with open(folder / "weed.log", "w") as log:
        weed = subprocess.Popen(
            [find_weed(), "server", *(f"-{name}={value}" for name, value in options.items())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder,
            env={"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
        )
    deadline = time.monotonic() + 120
    while weed.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports[0])):
            return ports[0], ports[2]
        time.sleep(0.1)
    sys.exit(f"SeaweedFS did not start:\n{(folder / 'weed.log').read_text()[-3000:]}")


def remove_sockets(folder):
    for port in json.loads((Path(folder) / "ports").read_text()):
        for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            path.unlink()


class _Store(Faults):
    """What a test does to a bucket. It goes past the front."""

    def __init__(self, port, master_port):
        import botocore.session

        super().__init__()
        self._grow = f"http://127.0.0.1:{master_port}/vol/grow?count=1&collection="
        self.ages, self.settings = {}, {}
        keys = {name.lower(): value for name, value in KEYS.items()}
        self._s3 = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys
        )

    def create(self, name):
        self._s3.create_bucket(Bucket=name)
        # In its first 15 seconds, SeaweedFS holds back a write for which it has no volume yet.
        urllib.request.urlopen(self._grow + name).close()

    def drop(self, name):
        self._s3.delete_bucket(Bucket=name)

    def configure(self, name, settings):
        self.settings[name] = settings

    def call(self, name, operation, arguments):
        return getattr(self._s3, operation)(Bucket=name, **arguments)

    def _keys(self, name, prefix):
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def objects(self, name, prefix):
        found = {}
        for key in sorted(self._keys(name, prefix)):
            # A live run may delete an object after it was listed.
            with contextlib.suppress(self._s3.exceptions.NoSuchKey):
                found[key.removeprefix(prefix)] = (
                    b"" if key.endswith("/") else self._read(name, key)
                )
        return found

    def _read(self, name, key):
        return self._s3.get_object(Bucket=name, Key=key)["Body"].read()

    def put(self, name, key, content):
        self.ages.pop((name, key), None)
        self._s3.put_object(Bucket=name, Key=key, Body=content)

    def delete(self, name, prefix):
        for key in sorted(self._keys(name, prefix), reverse=True):
            self._s3.delete_object(Bucket=name, Key=key)

    def age(self, name, key, seconds):
        self.ages[name, key] = email.utils.formatdate(time.time() - seconds, usegmt=True)


def _understand(method, target, headers):
    """The bucket, verb and object of a request."""
    path, _, query = target.partition("?")
    name, _, key = urllib.parse.unquote(path[1:]).partition("/")
    query = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
    if not key:
        if "uploads" in query or "list-type" in query:
            return name, "uploads" if "uploads" in query else "list", query.get("prefix", "")
        return name, "describe", ""
    if method == "POST":
        return name, "begin" if "uploads" in query else "complete", key
    if method == "DELETE":
        return name, "abort" if "uploadId" in query else "delete", key
    if method == "PUT":
        return name, "copy" if "x-amz-copy-source" in headers else "write", key
    return name, "read", key


class _Front(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, store, port, *arguments):
        self.store, self.weed = store, http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.closing(self.weed), contextlib.suppress(ConnectionError):
            super().__init__(*arguments)

    def answer(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        name, verb, key = _understand(self.command, self.path, self.headers)
        with self.store.lock:
            action = self.store.meet(name, f"{verb} {key}")
        region = self.store.settings.get(name, {}).get("region")
        if action == "hold" or len(body) < length:
            self.close_connection = True
        elif isinstance(action, int):
            self.refuse(
                action, _CODES.get(action) or http.HTTPStatus(action).phrase.replace(" ", "")
            )
        elif region and f"/{region}/" not in self.headers.get("Authorization", ""):
            self.refuse(301, "PermanentRedirect", [("x-amz-bucket-region", region)])
        else:
            status, headers, content = self.pass_on(name, verb, key, body)
            if region:
                headers["X-Amz-Bucket-Region"] = region
            if action == "lose":
                self.close_connection = True
            else:
                self.reply(status, headers.items(), content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def pass_on(self, name, verb, key, body):
        sent = {header: value for header, value in self.headers.items() if header != "Expect"}
        if self.command in ("PUT", "DELETE"):
            sent = self.without(self.store.settings.get(name, {}).get("ignores", ()), sent, body)
        self.weed.close()  # SeaweedFS closes idle connections.
        self.weed.request(self.command, self.path, body, sent)
        reply = self.weed.getresponse()
        content, headers = reply.read(), dict(reply.getheaders())
        if verb == "write" and reply.status == 200:
            self.store.ages.pop((name, key), None)
        elif (name, key) in self.store.ages:
            headers["Last-Modified"] = self.store.ages[name, key]
        return reply.status, headers, content

    def without(self, ignored, sent, body):
        """The signature covers the headers, so a request that loses one is signed again."""
        from botocore import auth, awsrequest, credentials

        if not set(ignored) & set(sent):
            return sent
        kept = {name: value for name, value in sent.items() if name not in ignored}
        request = awsrequest.AWSRequest(
            self.command, f"http://{sent['Host']}{self.path}", kept, body
        )
        auth.S3SigV4Auth(credentials.Credentials(*KEYS.values()), "s3", "us-east-1").add_auth(
            request
        )
        return dict(request.headers.items())

    def refuse(self, status, code, headers=()):
        said = http.HTTPStatus(status).phrase
        content = f"<Error><Code>{code}</Code><Message>{said}</Message></Error>"
        self.reply(status, headers, content.encode())

    def reply(self, status, headers, content):
        self.send_response_only(status)
        headers = {name: value for name, value in headers if name != "Transfer-Encoding"}
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024


def serve(control):
    port, master_port = _start_weed(Path(control).parent)
    store = _Store(port, master_port)
    server = _Server(("127.0.0.1", 0), functools.partial(_Front, store, port))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    obey(control, store)
    print(server.server_port, flush=True)
    sys.stdin.read()
    os._exit(0)
