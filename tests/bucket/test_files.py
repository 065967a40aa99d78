"""Files, journals and passing errors, through the real client."""

import os

import pytest

from jaxresume.config.load import load
from jaxresume.errors import ReadFailed, Refused, SaveFailed
from jaxresume.run.directory import journal
from jaxresume.storage import files, growing, retries
from jaxresume.storage.gcs import client
from jaxresume.storage.s3 import client as s3_client
from tests.support.bucket import inside, on_both, until


def impatient(monkeypatch, seconds=0.05):
    monkeypatch.setattr(client, "RETRY_SECONDS", seconds)
    monkeypatch.setattr(s3_client, "RETRY_SECONDS", seconds)
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.01)


@pytest.mark.parametrize(
    "path",
    ["az://bucket/a", "gs://", "gs://A/a", "gs:/abc/a", "gs://abc/a#1", "gs://abc/../a", "/gs/a/b"],
)
def test_a_path_that_would_lead_elsewhere_is_refused(path):
    with pytest.raises(Refused, match="Cannot use"):
        files.resolve(path)


@on_both
@inside
def test_placeholders_for_folders_are_no_files(bucket):
    root = files.resolve(f"{bucket.url}/my run/")
    for placeholder in ("my run/", "my run/1/", "my run/1/empty/"):
        bucket.put(placeholder, b"")
    for name in ("1/d/x", "1/y", "10/y", "1.txt"):
        files.write(root / name, name.encode())
    assert files.names(root) == ["1", "1.txt", "10"]
    assert files.sizes(root / "1") == {"d/x": 5, "y": 3}
    assert files.read(root / "1") is None
    files.remove(root / "1")
    assert bucket.objects("my run/") == {"": b"", "1.txt": b"1.txt", "10/y": b"10/y"}
    assert files.names(files.resolve(bucket.url)) == ["my run"]


@inside
def test_orbaxs_listings_see_what_another_host_wrote(bucket):
    root = files.resolve(f"{bucket.url}/run")
    bucket.put("run/a", b"a")
    assert [path.name for path in root.iterdir()] == ["a"]
    bucket.put("run/b", b"b")
    bucket.delete("run/a")
    assert [path.name for path in root.iterdir()] == ["b"]
    assert not (root / "a").exists()


@pytest.mark.parametrize("fault", [429, 503, "lose"])
@on_both
@inside
def test_passing_errors_are_retried(bucket, monkeypatch, fault):
    impatient(monkeypatch, 60)
    path = files.resolve(f"{bucket.url}/run") / "a"
    for verb in ("write", "read", "list", "delete"):
        bucket.fault(f"^{verb} run/", fault, times=2)
    files.write(path, b"a")
    assert (files.read(path), files.names(path.parent)) == (b"a", ["a"])
    files.remove(path)
    # In S3 a deletion is not sent again once the object is seen to be gone.
    spared = (bucket.scheme, fault) == ("s3", "lose")
    assert (bucket.objects(), len(bucket.struck())) == ({}, 8 - spared)


@pytest.mark.parametrize("status", [403, 503])
@on_both
@inside
def test_lasting_errors_name_their_cause_and_never_read_as_empty(bucket, monkeypatch, status):
    impatient(monkeypatch)
    root = files.resolve(f"{bucket.url}/run")
    bucket.fault("run", status)
    for look in (files.names, files.numbered, files.sizes, files.read):
        with pytest.raises(ReadFailed, match=f"Could not read {root}/?: HTTP {status}"):
            look(root)
    with pytest.raises(SaveFailed, match=f"Could not write {root}/a: HTTP {status}"):
        files.write(root / "a", b"a")
    with pytest.raises(SaveFailed, match=f"HTTP {status}"):
        files.remove(root)
    asked_why = bucket.scheme == "s3"  # A HEAD that is denied is followed by a GET.
    assert (len(bucket.struck()) == 6 + asked_why) == (status == 403)


@on_both
@inside
def test_a_missing_bucket_is_named(bucket):
    root = files.resolve(f"{bucket.scheme}://no-such-bucket/run")
    for use in (files.names, files.read, files.remove, lambda path: files.write(path, b"a")):
        with pytest.raises(Refused, match=f"There is no bucket {bucket.scheme}://no-such-bucket"):
            use(root)


@pytest.mark.process
def test_missing_credentials_get_one_message(bucket, processes):
    # Still the emulator's address, by the setting that does not waive credentials.
    env = dict(bucket.options["env"])
    env.update(API_ENDPOINT_OVERRIDE=env["STORAGE_EMULATOR_HOST"], STORAGE_EMULATOR_HOST=None)
    process = processes.jaxresume("history", f"{bucket.url}/run", **{**bucket.options, "env": env})
    (line,) = process.ends(2).err.splitlines()
    assert "no usable Google Cloud credentials" in line


@on_both
@inside
def test_a_config_is_read_from_a_bucket(bucket):
    text = b"{run_dir: r, task: {name: mlp}, data: {batch_size: 7}, train: {steps: 1}}"
    bucket.put("a.yaml", text)
    bucket.put("empty.yaml", b"")
    assert load(f"{bucket.url}/a.yaml").data.batch_size == 7
    for name, message in (("empty", "is empty"), ("b", "Cannot read the config")):
        with pytest.raises(Refused, match=message):
            load(f"{bucket.url}/{name}.yaml")


def writer_in(bucket, monkeypatch, every):
    monkeypatch.setattr(growing, "EVERY_SECONDS", every)
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    folder = files.resolve(f"{bucket.url}/history")
    return journal.JournalWriter(folder), lambda: [line["step"] for line in journal.read(folder)]


@on_both
@inside
def test_lines_arrive_with_no_sync_and_despite_lost_replies(bucket, monkeypatch):
    impatient(monkeypatch, 60)
    writer, stored = writer_in(bucket, monkeypatch, every=0.01)
    bucket.fault("^write", "lose", times=3)
    for step in (1, 2, 3):
        writer.add({"step": step})
        until(lambda step=step: step in stored())
    writer.close()
    assert stored() == [1, 2, 3]


@inside
def test_adding_goes_on_into_the_next_files_while_an_upload_hangs(bucket, monkeypatch):
    writer, stored = writer_in(bucket, monkeypatch, every=600)
    bucket.fault("^write history/0.jsonl", "hold")
    for step in range(1, 1001):
        writer.add({"step": step})
    until(bucket.struck)
    for step in range(1001, 2002):
        writer.add({"step": step})
    assert (bucket.objects(), len(bucket.struck())) == ({}, 1)
    bucket.heal()
    writer.sync()
    assert stored() == [*range(1, 2002)]
    writer.close()
    assert sum(request.startswith("write") for request in bucket.requests()) == 4


@inside
def test_writes_to_one_object_are_a_second_apart(bucket, monkeypatch):
    pauses = []
    monkeypatch.setattr(growing.time, "monotonic", lambda: 100.0)
    monkeypatch.setattr(growing.time, "sleep", pauses.append)
    file = files.Appender(files.resolve(f"{bucket.url}/a"))
    for _ in range(2):
        file.add(b"a")
        file.sync()
    file.close()
    assert (pauses, bucket.objects()) == ([0, 1], {"a": b"aa"})


@pytest.mark.parametrize("every", [0.01, 600])
@on_both
@inside
def test_an_upload_that_failed_in_the_background_is_raised(bucket, monkeypatch, every):
    writer, _ = writer_in(bucket, monkeypatch, every)
    bucket.fault("^write history/0.jsonl", 403)
    writer.add({"step": 1})
    with pytest.raises(SaveFailed, match=r"0\.jsonl: HTTP 403"):
        until(lambda: writer.add({"step": 2 if every < 1 else 1000}))
    with pytest.raises(SaveFailed, match="HTTP 403"):
        writer.close()


@on_both
@inside
def test_a_journal_never_replaces_another_writers(bucket):
    bucket.put("a", b"theirs")
    file = files.Appender(files.resolve(f"{bucket.url}/a"))
    file.add(b"ours")
    with pytest.raises(SaveFailed, match="another writer"):
        file.close()
    assert bucket.objects() == {"a": b"theirs"}


@pytest.mark.process
def test_a_local_run_loads_no_cloud_client_and_opens_no_connection(processes, bucket, run_dir):
    script = """
import sys
connections = []
sys.addaudithook(lambda event, given: event == "socket.connect" and connections.append(given))
from tests.support.loops import loop
assert loop(sys.argv[1], stop_at=2).step == 2 and loop(sys.argv[1]).step == 9
clients = ("botocore", "gcsfs", "google.cloud.storage")
print(connections, [name for name in clients if name in sys.modules])
"""
    process = processes.python("-c", script, os.fspath(run_dir), **bucket.options)
    assert process.ends(0).out == "[] []\n"
