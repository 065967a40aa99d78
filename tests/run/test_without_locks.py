"""A file system where flock fails: a lease takes the place of each lock."""

import contextlib
import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxresume.errors import Refused, SaveFailed
from jaxresume.run.directory import inbox
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage import files, holders, lease, lock
from jaxresume.storage.lock import Lock, holder
from tests.support.bucket import until
from tests.support.loops import loop
from tests.support.runs import assert_same_run

REAL_FLOCK = fcntl.flock


def take_locks_away(monkeypatch, number=errno.ENOSYS):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", fail)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    take_locks_away(monkeypatch)
    monkeypatch.setattr(lease, "_RENEWALS_IN_A_TERM", 1000)
    return files.resolve(tmp_path)


@contextlib.contextmanager
def held(folder):
    taken = Lock(folder)
    try:
        yield taken
    finally:
        taken.release()


def leave_lease(folder, seconds, **more):
    """As a process of another machine does when it is killed, or when it takes over."""
    place = folder / "lock.lease/held"
    place.mkdir(parents=True, exist_ok=True)
    fields = {"format": 1, "holder": "process 7 on far", "token": "theirs", "seconds": seconds}
    (place / "theirs").write_text(json.dumps({**fields, **more}))
    return place / "theirs"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_run_resumes_and_keeps_out_a_second_writer(tmp_path, folder, monkeypatch, number):
    take_locks_away(monkeypatch, number)
    run_dir = tmp_path / "run"

    def each(run):
        if run.step == 5:
            directory = RunDirectory(run_dir)
            assert [inbox.is_open(directory, attempt) for attempt in (1, 2)] == [False, True]
            with pytest.raises(Refused, match=f"in use by process {os.getpid()} on"):
                loop(run_dir)

    with monkeypatch.context() as patch:
        patch.setattr(lock, "describe_process", lambda: "the first launch")
        loop(run_dir, stop_at=4)
    assert len(loop(run_dir, each=each).seen) == 5
    assert holder(files.resolve(run_dir)) is None
    assert not (run_dir / "lock.lease").exists()
    loop(tmp_path / "baseline")
    assert_same_run(run_dir, tmp_path / "baseline")


@pytest.mark.parametrize("dead", [False, True])
def test_of_rivals_that_start_together_one_wins(folder, dead):
    gate = threading.Barrier(8)

    def rival():
        gate.wait()
        return Lock(folder)

    for _ in range(10):
        if dead:
            leave_lease(folder, 0.02)
        with ThreadPoolExecutor(8) as pool:
            rivals = [pool.submit(rival) for _ in range(8)]
        winners = [one.result() for one in rivals if not isinstance(one.exception(), Refused)]
        for winner in winners:
            winner.check()
            winner.release()
        assert len(winners) == 1
        assert os.listdir(folder) == ["lock"]


def test_the_lease_of_another_machine_is_waited_out(folder, caplog):
    caplog.set_level("INFO", "jaxresume")
    leave_lease(folder, 0.2, machine="another", pid=2**22 + 1)
    with held(folder):
        assert "waiting up to 0.2s to see whether process 7 on far is still alive" in caplog.text
        assert f"process {os.getpid()} on" in holder(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which machine this is")
def test_the_lease_of_a_dead_process_of_this_machine_is_taken_at_once(folder):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        leave_lease(folder, 3600, machine=holders._machine(), pid=process.pid)
        assert holder(folder) == "process 7 on far"
    assert holder(folder) is None
    with held(folder) as taken:
        taken.check()


def test_a_reader_goes_by_the_clock_of_the_file_system(folder, monkeypatch):
    file = leave_lease(folder, 600)
    os.utime(file, (time.time() - 60,) * 2)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + 86400)
        assert holder(folder) == "process 7 on far"
    os.utime(file, (time.time() - 700,) * 2)
    assert holder(folder) is None


def test_a_writer_that_lost_its_lease_changes_nothing_more(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "a").write_text("a")
    with held(folder) as first:
        (folder / "lock.lease/held").rename(folder / "taken")
        theirs = leave_lease(folder, 20)
        with pytest.raises(SaveFailed, match="lost its lease"):
            until(first.check)
        changes = (files.remove, lambda a: files.write(a, b"b"), lambda a: files.move(a, a / "b"))
        for change in changes:
            with pytest.raises(SaveFailed, match="lost its lease"):
                change(files.Path("a"))
    assert ((folder / "a").read_text(), theirs.exists()) == ("a", True)


def test_a_machine_with_locks_heeds_a_lease(folder, monkeypatch):
    with held(folder):
        monkeypatch.setattr(fcntl, "flock", REAL_FLOCK)
        assert holder(folder)
        with pytest.raises(Refused, match="in use by"):
            Lock(folder)
    leave_lease(folder, 0.02)
    with held(folder):
        assert os.listdir(folder) == ["lock"]


def test_a_machine_without_locks_warns_once_of_a_writer_that_it_cannot_see(folder, caplog):
    (folder / "lock").write_text("process 7 on far\n")
    for _ in range(2):
        with held(folder) as taken:
            taken.sign()
    assert caplog.text.count("its last writer: process 7 on far") == 1


def test_those_who_wait_for_a_cache_take_turns(folder):
    inside = []

    def work(_):
        with lock.wait_for(folder):
            inside.append(1)
            time.sleep(0.05)
            count = len(inside)
            inside.pop()
        return count

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [1] * 4
