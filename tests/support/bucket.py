"""A bucket on gcp-storage-emulator, in a network namespace with only loopback.

To use it, put this in a conftest.py:

    from tests.support.bucket import bucket, emulator, insider  # noqa: F401

- `processes.train(config, f"run_dir={bucket.url}/run", **bucket.options)` starts a process there.
- The `Bucket`'s methods look at the objects and inject faults. They speak to the emulator over a
  Unix socket, so the pytest process needs no cloud client.
- A test under `@inside` runs in a process in the namespace, and may call jaxresume directly.

The emulator ignores generation preconditions, so they are enforced here, in front of it.
"""

import collections
import contextlib
import datetime
import functools
import http.server
import importlib
import inspect
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import urllib.parse
import uuid
from multiprocessing.connection import Client, Listener
from pathlib import Path

import pytest

_ROOT = Path(__file__).parents[2]
_TIMEOUT = 120


class Bucket:
    def __init__(self, name, control, options):
        self.name, self.url = name, f"gs://{name}"
        self.options = options
        self._control = control

    def _call(self, method, *arguments):
        with Client(self._control) as connection:
            connection.send((method, self.name, *arguments))
            return connection.recv()

    def objects(self, prefix=""):
        """The content of each object whose name starts with `prefix`, by the rest of its name."""
        return self._call("objects", prefix)

    def put(self, key, content):
        self._call("put", key, content)

    def delete(self, prefix):
        self._call("delete", prefix)

    def age(self, key, seconds=3600):
        """Make an object older by the store's clock. A dead writer's lease then costs no wait."""
        self._call("age", key, seconds)

    def upload(self, folder, key):
        """As tools do that make a placeholder object for each folder."""
        self.put(f"{key}/", b"")
        for path in Path(folder).rglob("*"):
            name = f"{key}/{path.relative_to(folder)}"
            self.put(*((f"{name}/", b"") if path.is_dir() else (name, path.read_bytes())))

    def download(self, key, folder):
        for name, content in self.objects(f"{key}/").items():
            if name and not name.endswith("/"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        return folder

    def fault(self, pattern, action, times=None, after=0):
        """Meet requests like `write run/lease.json` with `action`, once `after` have passed.

        The verbs are read, list, write, copy (with the target's name) and delete. The action is an
        HTTP status, "lose" (carry it out, and send no reply) or "hold" (no answer until `heal`).
        """
        self._call("fault", pattern, action, times, after)

    def struck(self):
        """The requests that have met a fault since the last `heal`."""
        return self._call("struck")

    def heal(self):
        """End all faults. Requests that were held are dropped."""
        self._call("heal")

    def requests(self):
        return self._call("requests")


def until(condition):
    deadline = time.monotonic() + _TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it took too long"
        time.sleep(0.01)


@contextlib.contextmanager
def _helper(role, prefix, env, *arguments):
    merged = {name: value for name, value in {**os.environ, **env}.items() if value is not None}
    merged.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [*prefix, sys.executable, "-m", __name__, role, *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=merged, cwd=_ROOT, text=True
    ) as one:
        try:
            yield one
        finally:
            one.kill()


@pytest.fixture(scope="session")
def emulator(loopback_only):
    """The emulator's control socket, and what `processes` needs to start a client of it."""
    with tempfile.TemporaryDirectory() as folder:
        control = f"{folder}/control"
        with _helper("serve", loopback_only, {}, control) as server:
            address = f"127.0.0.1:{int(server.stdout.readline())}"
            env = {
                "STORAGE_EMULATOR_HOST": f"http://{address}",
                "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
                "TENSORSTORE_GCS_BACKEND": "gcs",
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x",
                "FSSPEC_GCS": '{"token": "anon"}',
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                # With no credentials to find, Orbax takes the bucket for a plain one.
                "GOOGLE_APPLICATION_CREDENTIALS": None,
                "CLOUDSDK_CONFIG": f"{folder}/gcloud",
                "NO_GCE_CHECK": "true",
                **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), address),
                **dict.fromkeys(name for name in os.environ if name.lower().endswith("_proxy")),
                "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"],
            }
            yield control, {"prefix": loopback_only, "env": env}


@pytest.fixture
def bucket(emulator):
    made = Bucket(f"test-{uuid.uuid4().hex[:12]}", *emulator)
    made._call("create")
    yield made
    made.heal()
    made.delete("")


@pytest.fixture(scope="session")
def insider(emulator):
    """One process for all the tests under `@inside`, so that its imports are paid for once."""
    options = emulator[1]
    with _helper("work", options["prefix"], options["env"]) as worker:
        yield worker


def inside(test):
    """Run the test in the namespace. It may take `bucket`, `tmp_path`, `monkeypatch`, `said` (the
    messages logged so far) and parameters that JSON can hold."""
    own = ("bucket", "tmp_path", "monkeypatch", "said")
    parameters = [name for name in inspect.signature(test).parameters if name not in own]

    @functools.wraps(test)
    def outside(insider, bucket, tmp_path, **values):
        job = [test.__module__, test.__name__, bucket.name, bucket._control, str(tmp_path), values]
        print(json.dumps(job), file=insider.stdin, flush=True)
        if failure := json.loads(insider.stdout.readline()):
            pytest.fail(failure, pytrace=False)

    names = ("insider", "bucket", "tmp_path", *parameters)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    outside.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return pytest.mark.process(outside)


def _work():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    log = logging.getLogger("jaxresume")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    for line in sys.stdin:
        module, name, bucket_name, control, folder, values = json.loads(line)
        said.clear()
        failure = None
        try:
            test = getattr(importlib.import_module(module), name).__wrapped__
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("XDG_CACHE_HOME", f"{folder}/cache")
                values.update(bucket=Bucket(bucket_name, control, None), tmp_path=Path(folder))
                values.update(monkeypatch=patch, said=said)
                test(**{name: values[name] for name in inspect.signature(test).parameters})
        except BaseException:
            failure = "\n".join([traceback.format_exc(), *said])
        print(json.dumps(failure), file=answers, flush=True)


class _Store:
    """The emulator's storage, with the faults and the record of requests of each bucket."""

    def __init__(self):
        from gcp_storage_emulator.storage import Storage

        self.storage = Storage(use_memory_fs=True)
        self.storage._write_config_to_file = lambda: None  # It dumps every object at each write.
        self.lock = threading.Condition()
        self._faults, self._struck, self._requests = (
            collections.defaultdict(list) for _ in range(3)
        )

    def create(self, name):
        from gcp_storage_emulator.handlers.buckets import create_bucket

        create_bucket(name, self.storage)["softDeletePolicy"] = {"retentionDurationSeconds": "0"}

    def described(self, name):
        return self.storage.objects.get(name, {})

    def objects(self, name, prefix):
        keys = [key for key in sorted(self.described(name)) if key.startswith(prefix)]
        read = functools.partial(self.storage.get_file, name)
        return {key.removeprefix(prefix): b"" if key.endswith("/") else read(key) for key in keys}

    def put(self, name, key, content):
        from gcp_storage_emulator.handlers.objects import _checksums, _make_object_resource

        resource = _make_object_resource(self.url, name, key, "text/plain", str(len(content)))
        self.storage.create_file(name, key, content, _checksums(content, resource))

    def delete(self, name, prefix):
        for key in [key for key in self.described(name) if key.startswith(prefix)]:
            self.storage.delete_file(name, key)

    def age(self, name, key, seconds):
        then = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=seconds)
        self.described(name)[key]["updated"] = then.strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    def fault(self, name, pattern, action, times, after):
        last = float("inf") if times is None else after + times
        self._faults[name].append((pattern, action, after, last, []))

    def struck(self, name):
        return self._struck[name]

    def heal(self, name):
        self._faults[name], self._struck[name] = [], []
        self.lock.notify_all()

    def requests(self, name):
        return self._requests[name]

    def meet(self, name, request):
        self._requests[name].append(request)
        faults = self._faults[name]
        for pattern, action, after, last, seen in faults:
            if re.search(pattern, request):
                seen.append(request)
                if after < len(seen) <= last:
                    self._struck[name].append(request)
                    if action == "hold":
                        self.lock.wait_for(lambda: self._faults[name] is not faults)
                    return action
        return None


def _understand(method, target, body):
    """The bucket, verb and object of a request to the JSON API, and its query."""
    path, _, query = target.partition("?")
    query = dict(urllib.parse.parse_qsl(query))
    match = re.search(r"/b/([^/]+)/o(?:/(.+))?$", path)
    if not match:
        return None, None, None, query
    name, key = match[1], match[2]
    if key and "/rewriteTo/" in key:
        return name, "copy", urllib.parse.unquote(key.rpartition("/o/")[2]), query
    if key:
        return name, "delete" if method == "DELETE" else "read", urllib.parse.unquote(key), query
    if method == "GET":
        return name, "list", query.get("prefix", ""), query
    named = re.search(rb'"name": ?"([^"]*)"', body[:2000])
    return name, "write", query.get("name") or (named[1].decode() if named else ""), query


def _serve(control):
    import io

    from gcp_storage_emulator.server import RequestHandler, Router

    store = _Store()

    class Handler(RequestHandler):
        def answer(self):
            length = self.headers.get("Content-Length")
            body = self.rfile.read(int(length)) if length else b""
            if length:
                self.rfile = io.BytesIO(body)
            name, verb, key, query = _understand(self.command, self.path, body)
            wire, self.wfile = self.wfile, io.BytesIO()
            with store.lock:
                action = store.meet(name, f"{verb} {key}")
                now = store.described(name).get(key, {}).get("generation", "0")
                if isinstance(action, int):
                    self.refuse(action)
                elif query.get("ifGenerationMatch", now) != now and "upload_id" not in query:
                    self.refuse(404 if verb != "write" and now == "0" else 412)
                elif verb == "read" and query.get("generation", now) != now:
                    self.refuse(404)
                elif action != "hold":
                    Router(self).handle(self.command)
            reply, self.wfile = self.wfile.getvalue(), wire
            if action != "lose":
                with contextlib.suppress(ConnectionError):
                    wire.write(reply)

        def refuse(self, status):
            error = {"code": status, "message": http.HTTPStatus(status).phrase}
            content = json.dumps({"error": error}).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    def obey(listener):
        while True:
            with listener.accept() as connection:
                method, *arguments = connection.recv()
                with store.lock:
                    connection.send(getattr(store, method)(*arguments))

    logging.disable()
    server = Server(("127.0.0.1", 0), functools.partial(Handler, store.storage))
    store.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    threading.Thread(target=obey, args=(Listener(control),), daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    {"serve": _serve, "work": _work}[sys.argv[1]](*sys.argv[2:])
