"""Credentials, regions and endpoints. Our own clients and TensorStore must all get the same."""

import contextlib
import datetime
import http.server
import json
import os
import socket
import threading
import urllib.error
import urllib.request

import pytest
import tensorstore as ts

from jaxresume.checkpoint import orbax_io
from jaxresume.errors import ReadFailed, Refused
from jaxresume.storage import files, ranged
from jaxresume.storage.s3 import account, libraries, relay
from tests.bucket.test_files import impatient
from tests.support.bucket import inside, on_s3
from tests.support.seaweed import KEYS, PUBLIC

pytestmark = on_s3

KEY, SECRET = KEYS.values()


def assert_every_client_reads(bucket):
    bucket.put("in/a b+é", b"content")
    folder = files.resolve(f"{bucket.url}/in")
    assert (files.names(folder), files.read(folder / "a b+é")) == (["a b+é"], b"content")
    assert ts.KvStore.open(orbax_io.kvstore(folder)).result()["a b+é"] == b"content"
    assert ranged.heads([files.find(folder / "a b+é")], 4) == [b"cont"]


def drop_keys(monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name)


def use_profile(tmp_path, monkeypatch, *lines):
    drop_keys(monkeypatch)
    (tmp_path / "config").write_text("\n".join(["[profile work]", *lines, ""]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")


@contextlib.contextmanager
def role_server(secrets):
    """On loopback, it answers as a container's and an instance's credentials servers do."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
            keys = {"AccessKeyId": KEY, "SecretAccessKey": secrets[-1], "Token": ""}
            content = json.dumps({**keys, "Expiration": soon.isoformat()})
            name = "<html></html>" if "?" in self.path else "role"
            self.send_response(200)
            self.end_headers()
            self.wfile.write((content if self.path.endswith("/role") else name).encode())

        do_PUT = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("kind", ["keys", "a program"])
@inside
def test_a_profile_gives_credentials_and_the_endpoint(bucket, tmp_path, monkeypatch, kind):
    keys = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}
    (tmp_path / "keys").write_text(json.dumps(keys))
    lines = [f"{name.lower()} = {value}" for name, value in KEYS.items()]
    lines = lines if kind == "keys" else [f"credential_process = cat {tmp_path / 'keys'}"]
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    use_profile(tmp_path, monkeypatch, f"endpoint_url = {endpoint}", *lines)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert account.current().client("us-east-1", 30).meta.endpoint_url == endpoint
    assert_every_client_reads(bucket)


@pytest.mark.parametrize("kind", ["container-role", "iam-role"])
@inside
def test_a_role_gives_credentials_and_they_are_renewed(bucket, monkeypatch, kind):
    drop_keys(monkeypatch)
    secrets = ["an older secret"]
    with role_server(secrets) as url:
        if kind == "container-role":
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{url}/role")
        else:
            monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)
            monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert account.current().source == kind
        assert account.current().keys().secret_key == secrets[0]
        secrets.append(SECRET)
        if kind == "iam-role":  # botocore keeps an instance's keys for ten minutes at least.
            account.current()._credentials._expiry_time -= datetime.timedelta(minutes=15)
        assert_every_client_reads(bucket)


@inside
def test_the_relay_gives_credentials_only_for_its_token(bucket):
    url, token_file = relay.start(account.current())
    assert os.stat(token_file).st_mode & 0o077 == 0
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(url)


@inside
def test_the_endpoint_for_s3_goes_before_the_one_for_all_services(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"] + "/")
    with role_server([""]) as other:
        monkeypatch.setenv("AWS_ENDPOINT_URL", other)
        assert_every_client_reads(bucket)


@inside
def test_a_bucket_in_another_region_is_found(bucket, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    bucket.configure(region="eu-central-1")
    assert_every_client_reads(bucket)


@inside
def test_the_right_to_ask_about_the_bucket_is_not_needed(bucket):
    bucket.fault("^describe", 403)
    assert_every_client_reads(bucket)


@inside
def test_without_credentials_only_a_public_bucket_is_read(bucket, monkeypatch):
    drop_keys(monkeypatch)
    with bucket.another(PUBLIC) as public:
        assert_every_client_reads(public)
        with pytest.raises(Refused, match="no usable AWS credentials"):
            files.write(files.resolve(f"{public.url}/a"), b"a")
    for look in (files.names, files.find, files.read):
        with pytest.raises(Refused, match=r"none were found.*aws configure"):
            look(files.resolve(f"{bucket.url}/a"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_ACCESS_KEY_ID", "unknown", "no usable AWS credentials.*InvalidAccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "no usable AWS credentials.*SignatureDoesNotMatch"),
        ("AWS_SECRET_ACCESS_KEY", "", "missing: AWS_SECRET_ACCESS_KEY"),
        ("AWS_PROFILE", "none", r"profile \(none\) could not be found"),
        ("AWS_ENDPOINT_URL", "127.0.0.1", "Invalid endpoint.*must begin with"),
    ],
)
@inside
def test_a_wrong_setting_is_named(bucket, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    for look in (files.names, files.find):
        with pytest.raises(Refused, match=message):
            look(files.resolve(f"{bucket.url}/a"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["credential_process = false"], "custom-process"),
        (["credential_process = {missing}"], "No such file.*missing"),
        (["role_arn = arn:aws:iam::1:role/a", "web_identity_token_file = {missing}"], "missing"),
    ],
)
@inside
def test_credentials_that_fail_are_no_missing_object(bucket, tmp_path, monkeypatch, lines, message):
    use_profile(tmp_path, monkeypatch, *(x.format(missing=tmp_path / "missing") for x in lines))
    for look in (files.find, files.read):
        with pytest.raises(Refused, match=message):
            look(files.resolve(f"{bucket.url}/a"))


@inside
def test_a_key_with_a_line_break_is_refused_and_not_shown(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY}\n")
    with pytest.raises(Refused, match=r"^The variable AWS_ACCESS_KEY_ID holds a line break"):
        files.find(files.resolve(f"{bucket.url}/a"))


@inside
def test_an_endpoint_that_refuses_or_is_no_s3_is_named(bucket, monkeypatch):
    impatient(monkeypatch)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(ReadFailed, match=f"Could not connect to the endpoint URL: .{endpoint}"):
            files.names(files.resolve(bucket.url))
    with role_server([""]) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(ReadFailed, match="the answer is not a listing"):
            files.names(files.resolve(bucket.url))


@inside
def test_an_endpoint_with_the_bucket_in_its_host_is_passed_on(bucket, tmp_path, monkeypatch):
    lines = [f"{name.lower()} = {value}" for name, value in KEYS.items()]
    use_profile(tmp_path, monkeypatch, *lines, "s3 =", "  addressing_style = virtual")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:9")
    account.current().bucket_regions[bucket.name] = "auto"  # So nothing is asked of that address.
    spec = ts.KvStore.Spec(libraries.kvstore(f"{bucket.url}/a")).to_json()
    assert (spec["endpoint"], spec.get("bucket", "")) == (f"http://{bucket.name}.localhost:9", "")
