"""What S3 does in its own way: ETags, preconditions, listings and uploads in parts."""

import os
import signal

import pytest

from jaxresume.errors import ReadFailed, Refused, SaveFailed
from jaxresume.storage import files, transfer
from jaxresume.storage.lock import Lock
from jaxresume.storage.s3 import parts, service
from jaxresume.storage.service import Conflict
from jaxresume.storage.store import Limits
from tests.bucket.test_files import impatient
from tests.bucket.test_lease import LEASE, held, renewals, run_in
from tests.support.bucket import inside, on_s3, until

pytestmark = on_s3

PART = 5 * 2**20


def large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "UPLOAD_BYTES", PART)
    monkeypatch.setattr(parts, "COPY_BYTES", PART)
    (tmp_path / "large").write_bytes(os.urandom(PART + 7))
    return files.resolve(tmp_path / "large")


def unfinished(bucket):
    return [entry["Key"] for entry in bucket.call("list_multipart_uploads").get("Uploads", ())]


@inside
def test_each_renewal_of_a_lease_has_another_etag(bucket, monkeypatch):
    with held(run_in(bucket, monkeypatch, renewals=1000)):
        etags = set()
        until(lambda: etags.add(service.find(f"{bucket.url}/{LEASE}").generation) or len(etags) > 3)


@inside
def test_409_is_tried_again_and_412_is_a_conflict(bucket, monkeypatch):
    impatient(monkeypatch, 60)
    url = f"{bucket.url}/a"
    bucket.fault("^write a", 409, times=2)
    first = service.write(url, b"1", 0)
    assert (len(bucket.struck()), service.find(url).generation) == (2, first)
    service.write(url, b"2", first)
    for place, over in ((url, 0), (url, first), (f"{bucket.url}/none", first)):
        with pytest.raises(Conflict):
            service.write(place, b"3", over)
    assert bucket.objects() == {"a": b"2"}


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match", None])
@inside
def test_a_server_without_conditional_writes_is_refused_but_can_be_read(bucket, header):
    bucket.put("data", b"a")
    bucket.configure(ignores=[header]) if header else bucket.fault("^write", 501)
    with pytest.raises(Refused, match=f"ignores {header}\\." if header else "refuses them"):
        Lock(files.resolve(f"{bucket.url}/run"))
    assert bucket.objects() == {"data": b"a"}
    assert files.read(files.resolve(f"{bucket.url}/data")) == b"a"


@inside
def test_a_server_that_takes_no_renewal_is_refused(bucket):
    bucket.fault(f"^write {LEASE}", 412, after=1)
    with pytest.raises(Refused, match="refuses If-Match with the right ETag"):
        Lock(files.resolve(f"{bucket.url}/run"))
    assert (renewals(bucket), bucket.objects()) == (4, {})


@inside
def test_a_deletion_spares_a_newer_object_on_servers_of_every_kind(bucket, monkeypatch):
    impatient(monkeypatch, 60)
    bucket.put("a", b"older")
    older = service.find(f"{bucket.url}/a")
    bucket.put("a", b"newer")
    bucket.configure(ignores=["If-Match"])
    for status in (503, 501):
        bucket.fault("^delete a", status, times=1)
        service.delete(older)
        assert bucket.objects() == {"a": b"newer"}
    bucket.fault("^delete a", 501, times=1)
    service.delete(service.find(older.path))
    assert bucket.objects() == {}


@inside
def test_an_object_that_was_replaced_is_neither_read_nor_copied(bucket):
    bucket.put("a", b"older")
    older = service.find(f"{bucket.url}/a")
    bucket.put("a", b"newer")
    assert service.read(older.path, older.generation) is None
    for use in (
        lambda: service.read_part(older, 1, 2),
        lambda: service.copy(older, older.path + "2"),
    ):
        with pytest.raises(FileNotFoundError, match="replaced"):
            use()


@inside
def test_a_request_that_gets_no_answer_times_out(bucket):
    url, limits = f"{bucket.url}/a", Limits(timeout=0.1, retry_timeout=0)
    files.find(url)
    bucket.fault("^(read|write) a", "hold")
    for ask in (lambda: service.find(url, limits), lambda: service.write(url, b"a", 0, limits)):
        with pytest.raises(OSError, match="Read timeout"):
            ask()


@inside
def test_odd_keys_are_listed_read_copied_and_deleted(bucket):
    names = ["a b", "a+b", "a%20b", "a%2Fb", "é/日本", "a&b=c", "a'<b>", "~a:b"]
    source, target = (files.resolve(f"{bucket.url}/{name}") for name in ("x +é", "y %"))
    for name in names:
        files.write(source / name, name.encode())
    files.move(source, target)
    found = {name: files.read(target / name) for name in files.sizes(target)}
    assert found == {name: name.encode() for name in names}
    assert files.names(target) == sorted(name.split("/")[0] for name in names)
    assert sorted(bucket.objects()) == sorted(f"y %/{name}" for name in names)


@pytest.mark.full
@inside
def test_a_listing_goes_past_a_thousand_keys_or_fails(bucket, monkeypatch):
    impatient(monkeypatch, 60)
    for number in range(1003):
        bucket.put(f"many/{number}/a+b", b"")
    folder = files.resolve(f"{bucket.url}/many")
    bucket.fault("^list many/$", 503, times=1, after=1)
    assert len(files.sizes(folder)) == 1003
    assert files.numbered(folder) == list(range(1003))
    bucket.fault("^list many/$", 403, after=1)
    with pytest.raises(ReadFailed, match="AccessDenied"):
        files.sizes(folder)


@inside
def test_a_folder_whose_objects_were_deleted_by_hand_is_gone(bucket):
    for key in ("steps/5/state/a", "steps/6/state/a"):
        bucket.put(key, b"a")
    bucket.delete("steps/5/")
    steps = files.resolve(f"{bucket.url}/steps")
    assert (files.names(steps), files.exists(steps / "5")) == (["6"], False)


@inside
def test_a_large_file_goes_in_parts_despite_lost_replies(bucket, tmp_path, monkeypatch):
    impatient(monkeypatch, 60)
    file, a, b = large_file(tmp_path, monkeypatch), *map(files.resolve(bucket.url).joinpath, "ab")
    for verb in ("begin", "write", "copy", "complete"):
        bucket.fault(f"^{verb} ", "lose", times=1)
    transfer.copy_file(file, a)
    bucket.fault("^complete b", "lose", times=1)
    bucket.fault("^complete b", 404, times=1)  # as a server does that forgets finished uploads
    transfer.copy_file(a, b)
    assert bucket.objects() == dict.fromkeys("ab", file.read_bytes())
    assert [bucket.requests().count(request) for request in ("write a", "copy b")] == [3, 3]
    assert (len(bucket.struck()), unfinished(bucket)) == (6, [])


@pytest.mark.parametrize(("request_", "status"), [("write", 403), ("complete", 404)])
@inside
def test_an_upload_that_fails_is_aborted(bucket, tmp_path, monkeypatch, request_, status):
    bucket.put("a", b"older")
    bucket.fault(f"^{request_} a", status)
    with pytest.raises(SaveFailed):
        transfer.copy_file(large_file(tmp_path, monkeypatch), files.resolve(f"{bucket.url}/a"))
    assert (bucket.objects(), unfinished(bucket)) == ({"a": b"older"}, [])


UPLOAD = """
import sys
from jaxresume.storage import files, transfer
from jaxresume.storage.s3 import parts
parts.UPLOAD_BYTES = 5 * 2**20
transfer.copy_file(*map(files.resolve, sys.argv[1:]))
"""


@pytest.mark.full
@pytest.mark.process
def test_the_parts_of_a_killed_upload_go_with_the_next(bucket, processes, tmp_path, monkeypatch):
    file = large_file(tmp_path, monkeypatch)
    arguments = ("-c", UPLOAD, file, f"{bucket.url}/a")
    bucket.fault("^write a", "hold", after=1)
    process = processes.python(*arguments, **bucket.options)
    process.until(bucket.struck).send(signal.SIGKILL).ends(-signal.SIGKILL)
    bucket.heal()
    assert (bucket.objects(), unfinished(bucket)) == ({}, ["a"])
    processes.python(*arguments, **bucket.options).ends(0)
    assert (bucket.objects(), unfinished(bucket)) == ({"a": file.read_bytes()}, [])


@inside
def test_unfinished_uploads_go_with_their_folder(bucket, said):
    for key in ("5/a", "50/a"):
        bucket.call("create_multipart_upload", Key=key)
    bucket.fault("^uploads", 403, times=1)
    files.remove(files.resolve(f"{bucket.url}/5"))
    assert "could not delete unfinished uploads" in said[0]
    files.remove(files.resolve(f"{bucket.url}/5"))
    assert unfinished(bucket) == ["50/a"]


@inside
def test_a_bucket_that_keeps_old_versions_gets_a_warning(bucket, said):
    service.warn_of_billed_deletions(f"{bucket.url}/run")
    assert said == []
    bucket.call("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})
    service.warn_of_billed_deletions(f"{bucket.url}/run")
    assert "keeps old versions" in said.pop()
    rule = {"ID": "a", "Status": "Enabled", "Filter": {"Prefix": ""}}
    rule["NoncurrentVersionExpiration"] = {"NoncurrentDays": 1}
    bucket.call("put_bucket_lifecycle_configuration", LifecycleConfiguration={"Rules": [rule]})
    service.warn_of_billed_deletions(f"{bucket.url}/run")
    assert said == []
    bucket.fault("^describe", 403)
    service.warn_of_billed_deletions(f"{bucket.url}/run")
    assert "could not see" in said.pop()
