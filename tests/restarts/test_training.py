"""`train --restarts` with real training, on one host and on two, on a disk and in a bucket."""

import json
import signal
import tempfile

import psutil
import pytest

from jaxresume.tools import requests
from tests.support import hosts
from tests.support.bucket import bucket, emulator  # noqa: F401
from tests.support.runs import assert_same_run, ending, history, steps

pytestmark = pytest.mark.process

ENDLESS = "train.epochs=1000000"
NO_SAVES = (ENDLESS, "checkpoint={every_steps: null, every_epochs: null}", "data.eval=null")
KILLED_IN_A_SAVE = ["open", r"\.saving.*/_CHECKPOINT_METADATA$", "SIGKILL"]


@pytest.fixture
def supervised(job, processes, run_dir, tmp_path):
    """The config saves at steps 5, 7, 10, 14, 15, 20 and 21."""

    def start(*arguments, faults=(), run=run_dir, **options):
        once = ("-m", "tests.restarts.once", tempfile.mkdtemp(dir=tmp_path), json.dumps(faults))
        command = ("train", job.config, f"run_dir={run}", "--restarts=1", *arguments)
        return processes.python(*once, *command, **options)

    return start


@pytest.fixture
def two_hosts(supervised, loopback_only):
    def start(*arguments, faults):
        place = (f"--coordinator={hosts.free_address()}", "--num-processes=2", *arguments)
        return hosts.Hosts(
            supervised(*place, f"--process-id={n}", faults=faults.get(n, ()), prefix=loopback_only)
            for n in range(2)
        )

    return start


def test_a_killed_run_ends_on_the_same_bits(supervised, job, run_dir):
    assert "killed by SIGKILL; restart 1" in supervised(faults=[["step", 9, "SIGKILL"]]).ends(0).err
    assert_same_run(run_dir, job.baseline)


@pytest.mark.full
def test_so_does_one_that_hangs_cannot_write_raises_and_aborts(supervised, job, run_dir):
    faults = [
        ["step", 3, 600],
        ["save", 10, "FSIZE"],
        ["step", 16, "raise x"],
        ["save", 21, "SIGABRT"],
    ]
    err = supervised("train.hang_timeout=10s", "--restarts=2", faults=faults).ends(0).err
    assert "(hang_timeout)" in err
    assert err.count("exited with code 1; restart") == 3
    assert "killed by SIGABRT; restart 4" in err
    assert_same_run(run_dir, job.baseline)


@pytest.mark.full
def test_a_bug_ends_at_the_limit(train, run_dir):
    err = train("--restarts=2", faults=[["step", 3, "raise a bug"]]).ends(1).err
    assert err.count("RuntimeError: a bug") == 3
    assert "Giving up" in err


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.full)]
)
def test_a_stop_signal_is_saved(supervised, run_dir, number):
    job = supervised(ENDLESS)
    job.until(lambda: steps(run_dir)).send(number).ends(75)
    assert ending(run_dir, 1)["step"] == steps(run_dir)[-1] == len(history(run_dir))
    assert "restart" not in job.err.replace(str(run_dir), "")


def test_a_kill_in_the_save_does_not_undo_a_stop_request(supervised, run_dir):
    job = supervised(*NO_SAVES, faults=[KILLED_IN_A_SAVE])
    job.until((run_dir / "attempts/1/history").exists)
    requests.stop(run_dir, wait=False)
    assert "killed by SIGKILL while the run was stopping" in job.ends(3).err
    assert not (run_dir / "attempts/2").exists()


@pytest.mark.full
def test_nor_a_notice(supervised, run_dir, tmp_path):
    job = supervised(*NO_SAVES, f"train.notice=file:{tmp_path}/notice", faults=[KILLED_IN_A_SAVE])
    job.until((run_dir / "attempts/1/history").exists)
    (tmp_path / "notice").touch()
    assert "killed by SIGKILL while the run was stopping" in job.ends(75).err
    assert not (run_dir / "attempts/2").exists()


@pytest.mark.full
def test_the_supervisor_holds_no_jax_and_obeys_a_stop_request(train, processes, run_dir):
    job = train(ENDLESS, "--restarts=3", fresh=True).until(lambda: steps(run_dir))
    supervisor = psutil.Process(job.popen.pid)
    supervisor.children()[0].kill()
    job.until(lambda: (run_dir / "attempts/2/history").exists())
    assert supervisor.num_threads() == 1
    assert not [each for each in supervisor.memory_maps() if "jaxlib" in each.path]
    processes.jaxresume("stop", run_dir).ends(0)
    job.ends(3)


@pytest.mark.full
def test_max_time_counts_from_the_first_start(supervised, run_dir):
    # The first process stalls past the limit in its first step, and is then killed.
    faults = [["step", 1, "SIGKILL"], ["step", 1, 20]]
    supervised(ENDLESS, "train.max_time=20s", faults=faults).ends(75)
    assert (ending(run_dir, 2)["reason"], steps(run_dir)) == ("max_time", [1])


@pytest.mark.full
def test_a_notice_is_saved_and_gives_the_machine_back(supervised, run_dir, tmp_path):
    job = supervised(ENDLESS, f"train.notice=file:{tmp_path}/notice").until(lambda: steps(run_dir))
    (tmp_path / "notice").touch()
    job.ends(75)
    assert ending(run_dir, 1)["step"] == steps(run_dir)[-1]
    assert not (run_dir / "attempts/2").exists()


@pytest.mark.full
@pytest.mark.parametrize("bucket", ["gs", "s3"], indirect=True)
def test_new_checkpoints_are_found_in_a_bucket(supervised, job, bucket, tmp_path):  # noqa: F811
    faults = [["save", 10, "SIGKILL"], ["save", 20, "SIGKILL"]]
    err = supervised(faults=faults, run=f"{bucket.url}/run", **bucket.options).ends(0).err
    assert "restart 2" in err
    assert "waiting up to" not in err
    assert_same_run(bucket.download("run", tmp_path / "copy"), job.baseline)


@pytest.mark.full
def test_two_hosts_meet_again_whichever_is_killed(
    two_hosts, job, processes, loopback_only, run_dir
):
    faults = {1: [["step", 9, "SIGKILL"]], 0: [["step", 18, "SIGKILL"]]}
    for host in two_hosts(faults=faults).ends(0):
        assert host.err.count("with no new checkpoint)") == 2
    baseline = run_dir.with_name("baseline")
    hosts.start(processes, loopback_only, 2, job.config, f"run_dir={baseline}").ends(0)
    assert_same_run(run_dir, baseline)


@pytest.mark.full
@pytest.mark.parametrize("victim", [0, 1])
def test_two_hosts_give_up_together(two_hosts, victim):
    faults = {victim: [["step", 2, "SIGKILL"], ["step", 3, "SIGKILL"]]}
    for host in two_hosts(faults=faults).ends(1):
        assert host.err.count("with no new checkpoint)") == host.err.count("Giving up") == 1


@pytest.mark.full
def test_a_host_may_come_back_before_the_other_has_missed_it(two_hosts):
    # On accelerators, the survivor hangs in a collective and its coordinator still answers.
    faults = {0: [["step", 9, 600]], 1: [["step", 9, "SIGKILL"]]}
    for host in two_hosts("--heartbeat-timeout=600", faults=faults).ends(0):
        assert host.err.count("with no new checkpoint)") == 1


@pytest.mark.full
def test_two_hosts_stay_stopped_if_one_is_killed_in_the_save(two_hosts, run_dir):
    both = two_hosts(*NO_SAVES, faults={0: [KILLED_IN_A_SAVE]})
    both[0].until((run_dir / "attempts/1/history").exists)
    requests.stop(run_dir, wait=False)
    assert all("while the run was stopping" in host.err for host in both.ends(3))


@pytest.mark.full
def test_a_signal_to_one_of_two_supervisors_ends_both(two_hosts, run_dir):
    both = two_hosts(ENDLESS, faults={})
    both[1].until(lambda: steps(run_dir)).send(signal.SIGTERM)
    assert not any("no new checkpoint" in host.err for host in both.ends(75))


@pytest.mark.full
def test_a_host_that_does_not_come_back_is_waited_for_once(two_hosts, run_dir):
    first, second = two_hosts(ENDLESS, "--restarts=5", "--join-timeout=15", faults={})
    second.until(lambda: steps(run_dir)).send(signal.SIGKILL)
    assert first.ends(75).err.count("with no new checkpoint)") == 1
    assert "did not come back" in first.err
