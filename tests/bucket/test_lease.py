"""The lease, against a store that enforces preconditions."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import files, lease
from jaxresume.storage.lock import Lock, holder
from tests.bucket.test_files import impatient
from tests.support.bucket import also_on_s3_in_full, inside, until

pytestmark = also_on_s3_in_full

LEASE = "run/lease.json"


def run_in(bucket, monkeypatch, term=20.0, renewals=5):
    monkeypatch.setattr(lease, "TERM_SECONDS", term)
    monkeypatch.setattr(lease, "_RENEWALS_IN_A_TERM", renewals)
    return files.resolve(f"{bucket.url}/run")


def held(run):
    stack = contextlib.ExitStack()
    stack.lock = Lock(run)
    stack.callback(stack.lock.release)
    return stack


def leave_lease(bucket, seconds):
    fields = {"format": 1, "holder": "process 7 on far", "token": "theirs", "seconds": seconds}
    bucket.put(LEASE, json.dumps(fields).encode())


def renewals(bucket):
    return bucket.requests().count(f"write {LEASE}")


@inside
def test_a_live_holder_refuses_a_newcomer_and_a_release_lets_it_in(bucket, monkeypatch, said):
    run = run_in(bucket, monkeypatch, renewals=100)
    assert holder(run) is None
    with held(run) as first:
        with pytest.raises(Refused, match=f"is in use by process {os.getpid()} on"):
            Lock(run)
        assert f"process {os.getpid()} on" in holder(run)
        first.lock.check()
    assert (holder(run), bucket.objects()) == (None, {})
    said.clear()
    with held(run):
        assert said == []


@inside
def test_a_check_sends_no_request(bucket, monkeypatch):
    with held(run_in(bucket, monkeypatch, term=600)) as first:
        before = bucket.requests()
        first.lock.check()
        assert bucket.requests() == before


@inside
def test_a_dead_writers_lease_is_waited_out_unless_it_is_long_dead(bucket, monkeypatch, said):
    run = run_in(bucket, monkeypatch)
    leave_lease(bucket, 0.3)
    with held(run):
        assert "waiting up to 0.3s to see whether process 7 on far is still alive" in said[0]
    said.clear()
    leave_lease(bucket, 600)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
    assert holder(run) == "process 7 on far"
    bucket.age(LEASE)
    assert holder(run) is None
    with held(run):
        assert said == []


@pytest.mark.parametrize("dead", [False, True])
@inside
def test_of_rivals_that_start_together_one_wins(bucket, monkeypatch, dead):
    run = run_in(bucket, monkeypatch, renewals=100)
    if dead:
        leave_lease(bucket, 0.2)
    bucket.fault(f"^write {LEASE}", "hold")
    with ThreadPoolExecutor(4) as pool:
        rivals = [pool.submit(Lock, run) for _ in range(4)]
        until(lambda: len(bucket.struck()) >= 4)
        bucket.heal()
    winners = [rival.result() for rival in rivals if not isinstance(rival.exception(), Refused)]
    for winner in winners:
        winner.check()
        winner.release()
    assert len(winners) == 1


@inside
def test_a_lost_reply_is_no_lost_lease(bucket, monkeypatch):
    impatient(monkeypatch)
    run = run_in(bucket, monkeypatch, renewals=1000)
    bucket.fault(f"^write {LEASE}", "lose", times=1)
    bucket.fault(f"^write {LEASE}", "lose", times=1, after=4)
    with held(run) as first:
        until(lambda: renewals(bucket) > 10)
        first.lock.check()
        assert len(bucket.struck()) == 2


@pytest.mark.parametrize("how", ["taken", "deleted"])
@inside
def test_a_writer_that_lost_its_lease_changes_nothing_more(bucket, monkeypatch, how):
    run = run_in(bucket, monkeypatch, renewals=1000)
    bucket.put("run/a", b"a")
    with held(run) as first:
        leave_lease(bucket, 20) if how == "taken" else bucket.delete(LEASE)
        before = bucket.objects()
        with pytest.raises(SaveFailed, match="on far" if how == "taken" else "deleted"):
            until(first.lock.check)
        for change in (files.remove, lambda path: files.write(path, b"b")):
            with pytest.raises(SaveFailed, match="lost its lease"):
                change(run / "a")
    assert bucket.objects() == before


@inside
def test_a_writer_that_cannot_renew_stops_trusting_its_lease(bucket, monkeypatch, said):
    with held(run_in(bucket, monkeypatch, term=0.4)) as first:
        bucket.fault(LEASE, 503)
        with pytest.raises(SaveFailed, match=r"could not be renewed in time \(HTTP 503"):
            until(first.lock.check)
    assert "was not released" in said[-1]


HOLD = """
import sys, time
from jaxresume.storage import files, lease, lock
lease.TERM_SECONDS = 1.0
held = lock.Lock(files.resolve(sys.argv[1]))
print("held", flush=True)
while files.read(files.resolve(sys.argv[2])) is None:
    time.sleep(0.01)
try:
    held.check()
finally:
    held.release()
"""


@pytest.mark.process
def test_a_paused_writer_fails_its_first_check_after_a_takeover(bucket, processes, tmp_path):
    def start(name):
        process = processes.python(
            "-c", HOLD, f"{bucket.url}/run", tmp_path / name, **bucket.options
        )
        return process.until(lambda: process.out)

    first = start("first").send(signal.SIGSTOP)
    second = start("second")
    (tmp_path / "first").touch()
    assert f"process {second.popen.pid} on" in first.send(signal.SIGCONT).ends(1).err
    (tmp_path / "second").touch()
    assert (second.ends(0).err, bucket.objects()) == ("", {})
