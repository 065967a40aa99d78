"""The emulator's process: its store, with preconditions and with faults on request."""

import collections
import contextlib
import datetime
import functools
import http.server
import json
import logging
import re
import sys
import threading
import urllib.parse
from multiprocessing.connection import Listener
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_TIMEOUT = 120


class Faults:
    """The faults and the record of requests of each bucket."""

    def __init__(self):
        self.lock = threading.Condition()
        self._faults, self._struck, self._requests = (
            collections.defaultdict(list) for _ in range(3)
        )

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


def obey(control, store):
    """Carry out a `Bucket`'s calls, in the background."""

    def work(listener):
        while True:
            with listener.accept() as connection:
                method, *arguments = connection.recv()
                with store.lock:
                    try:
                        connection.send(getattr(store, method)(*arguments))
                    except Exception as error:
                        connection.send(RuntimeError(f"{method}: {error!r}"))

    threading.Thread(target=work, args=(Listener(control),), daemon=True).start()


class _Store(Faults):
    """The emulator's storage."""

    def __init__(self):
        from gcp_storage_emulator.storage import Storage

        super().__init__()
        self.storage = Storage(use_memory_fs=True)
        self.storage._write_config_to_file = lambda: None  # It dumps every object at each write.
        self._folders = collections.defaultdict(set)

    def create(self, name):
        from gcp_storage_emulator.handlers.buckets import create_bucket

        create_bucket(name, self.storage)["softDeletePolicy"] = {"retentionDurationSeconds": "0"}

    def drop(self, name):
        self.delete(name, "")

    def configure(self, name, settings):
        self.storage.buckets[name].update(settings)

    def folders(self, name):
        return sorted(self._folders[name])

    def make_folders_above(self, name, key):
        self._folders[name].update(key[: slash.end()] for slash in re.finditer("/", key))

    def delete_folder(self, name, key):
        self._folders[name].discard(key)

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
        self.make_folders_above(name, key)

    def delete(self, name, prefix):
        for key in [key for key in self.described(name) if key.startswith(prefix)]:
            self.storage.delete_file(name, key)

    def age(self, name, key, seconds):
        then = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=seconds)
        self.described(name)[key]["updated"] = then.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _understand(method, target, body):
    """The bucket, verb and object of a request to the JSON API, and its query."""
    path, _, query = target.partition("?")
    query = dict(urllib.parse.parse_qsl(query))
    if match := re.search(r"/v1/b/([^/]+)/?$", path):
        return match[1], "describe", "", query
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


def serve(control):
    import io

    from gcp_storage_emulator.server import RequestHandler, Router

    store = _Store()

    class Handler(RequestHandler):
        generation = "0"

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
                self.generation = now if verb == "read" else "0"
                if isinstance(action, int):
                    self.refuse(action)
                elif query.get("ifGenerationMatch", now) != now and "upload_id" not in query:
                    self.refuse(404 if verb != "write" and now == "0" else 412)
                elif verb == "read" and query.get("generation", now) != now:
                    self.refuse(404)
                elif action != "hold":
                    Router(self).handle(self.command)
                    if verb in ("write", "copy"):
                        store.make_folders_above(name, key)
            reply, self.wfile = self.wfile.getvalue(), wire
            if action != "lose":
                with contextlib.suppress(ConnectionError):
                    wire.write(reply)

        def end_headers(self):
            # Cloud Storage sends this, and the emulator does not. Without it, TensorStore fails
            # when it reads an object a second time, which a save does now and then.
            if self.generation != "0":
                self.send_header("x-goog-generation", self.generation)
            super().end_headers()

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

    logging.disable()
    server = Server(("127.0.0.1", 0), functools.partial(Handler, store.storage))
    store.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    obey(control, store)
    print(server.server_port, flush=True)
    sys.stdin.read()
