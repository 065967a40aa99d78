"""A bucket on gcp-storage-emulator or on SeaweedFS, in a network namespace with only loopback.

To use it, put this in a conftest.py:

    from tests.support.bucket import bucket, emulator, insider  # noqa: F401

- `processes.train(config, f"run_dir={bucket.url}/run", **bucket.options)` starts a process there.
- The `Bucket`'s methods look at the objects and inject faults. They speak to the emulator over a
  Unix socket, so the pytest process needs no cloud client.
- A test under `@inside` runs in a process in the namespace, and may call jaxresume directly.
- `bucket` is a gs:// one. Under `@on_s3` it is an s3:// one, and under `@on_both` each in turn.
  `s3_bucket` is a second one, for a test that needs both at once.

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

from tests.support import emulator as gcs_server
from tests.support import seaweed as s3_server

_ROOT = Path(__file__).parents[2]
_TIMEOUT = 120

on_s3 = pytest.mark.parametrize("bucket", ["s3"], indirect=True)
on_both = pytest.mark.parametrize("bucket", ["gs", "s3"], indirect=True)
also_on_s3_in_full = pytest.mark.parametrize(
    "bucket", ["gs", pytest.param("s3", marks=pytest.mark.full)], indirect=True
)


class Bucket:
    def __init__(self, url, control, options):
        self.url, (self.scheme, self.name) = url, url.split("://")
        self.options = options
        self._control = control

    def _call(self, method, *arguments):
        with Client(self._control) as connection:
            connection.send((method, self.name, *arguments))
            if isinstance(result := connection.recv(), Exception):
                raise result
            return result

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
        """Set fields of the bucket's own description, by their names in the JSON API.

        In S3 they are its `region`, and the headers that the server `ignores` in a change.
        """
        self._call("configure", settings)

    def call(self, operation, **arguments):
        """Any operation of botocore's S3 client."""
        return self._call("call", operation, arguments)

    @contextlib.contextmanager
    def another(self, prefix="test-"):
        """A new bucket on the same server."""
        url = f"{self.scheme}://{prefix}{uuid.uuid4().hex[:12]}"
        made = Bucket(url, self._control, self.options)
        made._call("create")
        try:
            yield made
        finally:
            made.heal()
            made._call("drop")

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
        (no answer until `heal`). S3 also has begin, complete, abort and uploads (their listing),
        for uploads in parts.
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


def _without_aws_settings(folder):
    return {
        **dict.fromkeys(name for name in os.environ if name.startswith("AWS_")),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), f"{folder}/none"),
        "BOTO_CONFIG": f"{folder}/none",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def start_seaweed(loopback_only):
    """What `emulator` gives, for S3."""
    if not s3_server.find_weed():
        pytest.skip(
            "SeaweedFS is missing: install micromamba and run `make test`, or put `weed` on PATH"
        )
    with tempfile.TemporaryDirectory() as folder:
        env = {
            **_without_aws_settings(folder),
            **dict.fromkeys(name for name in os.environ if name.lower().endswith("_proxy")),
        }
        with _helper("s3", loopback_only, env, f"{folder}/control") as server:
            endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
            env |= {**s3_server.KEYS, "AWS_ENDPOINT_URL": endpoint}
            yield f"{folder}/control", {"prefix": loopback_only, "env": env}
        s3_server.remove_sockets(folder)


@pytest.fixture(scope="session")
def emulator(loopback_only):
    """The emulator's control socket, and what `processes` needs to start a client of it."""
    with tempfile.TemporaryDirectory() as folder:
        control = f"{folder}/control"
        with _helper("gs", loopback_only, {}, control) as server:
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
                **_without_aws_settings(folder),
                "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"],
            }
            yield control, {"prefix": loopback_only, "env": env}


@pytest.fixture
def bucket(request):
    scheme = getattr(request, "param", "gs")
    server = request.getfixturevalue({"gs": "emulator", "s3": "seaweed"}[scheme])
    with Bucket(f"{scheme}://", *server).another() as made:
        yield made


@pytest.fixture
def s3_bucket(seaweed):
    with Bucket("s3://", *seaweed).another() as made:
        yield made


@pytest.fixture(scope="session")
def insider(emulator):
    """One process for all the tests under `@inside`, so that its imports are paid for once."""
    options = emulator[1]
    with _helper("work", options["prefix"], options["env"]) as worker:
        yield worker


def inside(test):
    """Run the test in the namespace. It may take `bucket`, `s3_bucket`, `tmp_path`, `monkeypatch`,
    `said` (the messages logged so far) and parameters that JSON can hold."""
    own = ("bucket", "tmp_path", "monkeypatch", "said")
    parameters = [name for name in inspect.signature(test).parameters if name not in own]

    @functools.wraps(test)
    def outside(insider, bucket, tmp_path, **values):
        buckets = {"bucket": bucket, "s3_bucket": values.pop("s3_bucket", bucket)}
        made = {name: [x.url, x._control, x.options] for name, x in buckets.items()}
        job = [test.__module__, test.__name__, made, str(tmp_path), values]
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
        module, name, buckets, folder, values = json.loads(line)
        said.clear()
        failure = None
        try:
            test = getattr(importlib.import_module(module), name).__wrapped__
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("XDG_CACHE_HOME", f"{folder}/cache")
                values.update({name: Bucket(*made) for name, made in buckets.items()})
                for variable, value in values["s3_bucket"].options["env"].items():
                    if variable.startswith("AWS_") and value:
                        patch.setenv(variable, value)
                values.update(tmp_path=Path(folder), monkeypatch=patch, said=said)
                test(**{name: values[name] for name in inspect.signature(test).parameters})
        except BaseException:
            failure = "\n".join([traceback.format_exc(), *said])
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    {"gs": gcs_server.serve, "s3": s3_server.serve, "work": _work}[sys.argv[1]](*sys.argv[2:])
