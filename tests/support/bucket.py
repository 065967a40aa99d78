"""A bucket on gcp-storage-emulator, in a network namespace with only loopback.

To use it, put this in a conftest.py:

    from tests.support.bucket import bucket, emulator, insider  # noqa: F401

- `processes.train(config, f"run_dir={bucket.url}/run", **bucket.options)` starts a process there.
- The `Bucket`'s methods look at the objects and inject faults. They speak to the emulator over a
  Unix socket, so the pytest process needs no cloud client.
- A test under `@inside` runs in a process in the namespace, and may call jaxresume directly.

The emulator ignores generation preconditions, so they are enforced in front of it, in emulator.py.
"""

import contextlib
import functools
import importlib
import inspect
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from multiprocessing.connection import Client
from pathlib import Path

import pytest

from tests.support.emulator import serve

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

    def configure(self, **settings):
        """Set fields of the bucket's own description, by their names in the JSON API."""
        self._call("configure", settings)

    def folders(self):
        """Those that a hierarchical namespace would have. Each stays until it is deleted."""
        return self._call("folders")

    def make_folder(self, key):
        self._call("make_folders_above", f"{key.rstrip('/')}/")

    def delete_folder(self, key):
        self._call("delete_folder", key)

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

        The verbs are read, list, write, copy (with the target's name), delete and describe (the
        bucket). The action is an HTTP status, "lose" (carry it out, and send no reply) or "hold"
        (no answer until `heal`).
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
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": None,  # The class that users get.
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


if __name__ == "__main__":
    {"serve": serve, "work": _work}[sys.argv[1]](*sys.argv[2:])
