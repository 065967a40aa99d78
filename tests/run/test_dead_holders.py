"""A lease is taken at once from a holder that is known to be dead, and from no other."""

import json
import os
import subprocess
import sys

import pytest

from jaxresume.errors import Refused, SaveFailed
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage import files, holders, lease
from jaxresume.storage.lock import Lock, holder
from tests.run.test_without_locks import held, leave_lease, take_locks_away
from tests.support import spikes
from tests.support.loops import loop
from tests.support.runs import ending, steps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")

WAITING = "waiting up to"


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    take_locks_away(monkeypatch)
    caplog.set_level("INFO", "jaxresume")
    return files.resolve(tmp_path)


def test_a_live_process_is_not_dead_but_an_earlier_one_with_its_id_is():
    own = holders.describe_self()
    clock, started = own["started"]
    assert not holders.has_died(own)
    assert holders.has_died({**own, "started": [clock, started - 1]})
    assert not holders.has_died({**own, "started": ["time:[1]", started - 1]})
    assert not holders.has_died({"machine": own["machine"], "pid": own["pid"]})  # as released


def test_a_machine_with_the_same_host_name_is_another_machine():
    own = {**holders.describe_self(), "pid": 2**22 + 1}  # No process has this id.
    name, boot, namespace = own["machine"].split()
    assert holders.has_died(own)
    assert not holders.has_died({**own, "machine": f"{name} {boot[::-1]} {namespace}"})


def test_a_zombie_is_dead():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        fields = {"machine": holders.describe_self()["machine"], "pid": process.pid}
        assert not holders.has_died(fields)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert holders.has_died(fields)


@pytest.mark.process
def test_a_process_of_another_container_is_never_taken_for_dead():
    container = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("unshare cannot make a PID namespace here")
    program = (
        "import json, sys; from jaxresume.storage import holders;"
        "print(json.dumps([holders.describe_self(), holders.has_died(json.loads(sys.argv[1]))]))"
    )
    command = [*container, sys.executable, "-c", program, json.dumps(holders.describe_self())]
    theirs, takes_us_for_dead = json.loads(subprocess.check_output(command))
    assert not takes_us_for_dead
    assert not holders.has_died({**theirs, "pid": 2**22 + 1})
    assert theirs["started"] is None  # Its /proc shows our processes, and not its own.


@pytest.mark.parametrize("name", ["tpu-2", "tpu-3", "tpu", None])
def test_only_the_lease_of_a_deleted_machine_is_taken_at_once(folder, monkeypatch, caplog, name):
    monkeypatch.setenv("JAXRESUME_MACHINE", "tpu-4")
    monkeypatch.setenv("JAXRESUME_DELETED_MACHINES", "tpu-1,tpu-2")
    leave_lease(folder, 0.05, machine_name=name)
    with held(folder):
        assert (WAITING in caplog.text) == (name != "tpu-2")


def test_a_machine_that_is_said_to_be_deleted_itself_is_refused(folder, monkeypatch):
    monkeypatch.setenv("JAXRESUME_MACHINE", "tpu-1")
    with held(folder):
        monkeypatch.setenv("JAXRESUME_DELETED_MACHINES", "tpu-1")
        assert holder(folder)
        with pytest.raises(Refused, match="a name that was never used before"):
            Lock(folder)


def test_a_holder_that_was_wrongly_said_to_be_deleted_commits_nothing(folder, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 3600)  # Its clock gives it no reason to doubt.
    monkeypatch.setenv("JAXRESUME_MACHINE", "old")
    taken = []

    def take_over(run):
        if run.step == 2:
            monkeypatch.setenv("JAXRESUME_MACHINE", "new")
            monkeypatch.setenv("JAXRESUME_DELETED_MACHINES", "old")
            taken.append(Lock(folder / "run"))

    with pytest.raises(SaveFailed, match="has taken the run over"):
        loop(folder / "run", each=take_over)
    assert steps(folder / "run") == []
    taken[0].confirm()
    taken[0].release()


def test_a_holder_that_has_recorded_its_end_is_not_waited_for(folder, caplog):
    run = folder / "run"
    loop(run, stop_at=2)
    first = ending(run, 1)["lease"]
    leave_lease(run, 0.05, token=first)
    loop(run, stop_at=4)
    assert WAITING not in caplog.text
    leave_lease(run, 0.05, token="of a launch that has recorded no attempt yet")
    loop(run, stop_at=6)
    assert WAITING in caplog.text


@pytest.mark.full
def test_an_attempt_that_goes_back_has_not_given_up_its_lease(folder):
    spikes.loop(folder / "run", spikes.stream([20]))
    endings = [ending(folder / "run", number) for number in RunDirectory(folder / "run").numbers()]
    assert {(x["outcome"], "lease" in x) for x in endings} == {
        ("recovering", False),
        ("finished", True),
    }
