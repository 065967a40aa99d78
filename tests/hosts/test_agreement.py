"""What happens to one host becomes one decision on all."""

import os
import signal
import time

import pytest

from tests.support.configs import write_blobs
from tests.support.runs import ending, flip_a_bit, history, lines, on_disk, saves, steps

pytestmark = pytest.mark.process


def on_second(*faults):
    return {"each": {1: {"faults": list(faults)}}}


def test_sigterm_to_one_host_in_compilation_a_save_and_an_evaluation(job, start, run_dir):
    start(2, **on_second(["compilation", None, "SIGTERM"])).ends(75)
    assert steps(run_dir) == [2]
    in_a_save = {0: {"faults": [["os.rename", r"/5\.saving$", "SIGTERM"]]}}
    start(2, each=in_a_save).ends(75)
    assert steps(run_dir)[-1] == len(history(run_dir)) in (5, 6, 7)
    start(2, **on_second(["evaluation", 2, "SIGTERM"])).ends(75)
    assert steps(run_dir)[-1] == len(history(run_dir)) in (14, 15)

    # Damage that only the host which reads that part can see is one decision too.
    newest = run_dir / f"checkpoints/{steps(run_dir)[-1]}"
    flip_a_bit(max(newest.glob("state/ocdbt.process_1/d/*"), key=os.path.getsize))
    assert "is damaged" in start(2).ends(0)[0].err
    rows = history(run_dir)
    assert [row["batch"] for row in rows] == [row["batch"] for row in history(job.baseline)]
    assert [row["step"] for row in rows if "eval" in row] == [7, 14, 21]


@pytest.mark.full
def test_one_hosts_clock_and_request_make_all_save_once_at_one_step(start, run_dir):
    second = [["clock", 4, 3600], ["step", 15, "SIGUSR1"], ["step", None, 0.2]]
    slow_disk = [["os.rename", r"/5\.saving$", 1]]
    each = {0: {"faults": slow_disk}, 1: {"faults": second}}
    start(2, "checkpoint={every: 10m, every_epochs: null, keep_last: 9}", each=each).ends(0)
    assert steps(run_dir) == saves(run_dir)
    assert [line["reasons"] for line in lines(run_dir, "saves")][:2] == [["time"], ["request"]]
    assert (saves(run_dir)[0], len(saves(run_dir))) == (5, 3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("optimizer.learning_rate=0.5", "disagree on optimizer.learning_rate"),
        ("data.train=OTHER", "disagree on the training data"),
        ("data.eval=absent.npz", "No such file"),
    ],
)
def test_hosts_that_disagree_refuse_together(start, run_dir, tmp_path, config, message):
    config = config.replace("OTHER", write_blobs(tmp_path / "other.npz", 100, seed=9))
    for host in start(2, each={1: {"overrides": [config]}}).ends(2):
        assert message in host.err
        assert host.err.count("\n") == 1
    assert not run_dir.exists()


@pytest.mark.full
def test_hosts_that_do_not_share_the_run_directory_refuse_together(start, train, run_dir):
    run_dir.mkdir()
    hidden = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        f"mount -t tmpfs none '{run_dir}'; exec \"$@\"",
        "sh",
    ]
    for host in start(2, each={1: {"prefix": hidden}}).ends(2):
        assert "do not share" in host.err
    train(faults=[["step", 3, "SIGTERM"]]).ends(75)
    before = on_disk(run_dir)
    for host in start(2, each={1: {"prefix": hidden}}).ends(2):
        assert "disagree on the newest checkpoints" in host.err
    assert on_disk(run_dir) == before


@pytest.mark.parametrize("step", [10, pytest.param(21, marks=pytest.mark.full)])
def test_one_hosts_failed_write_ends_all_with_nothing_half_committed(start, run_dir, step):
    for host in start(2, **on_second(["save", step, "FSIZE"])).ends(1):
        assert f"Could not save step {step}" in host.err
        assert "File too large" in host.err
        assert "Traceback" not in host.err
    assert steps(run_dir)[-1] == {10: 7, 21: 20}[step]
    assert ending(run_dir, 1)["outcome"] == "failed"


@pytest.mark.parametrize(
    ("victim", "fault"),
    [
        (1, ["step", 12, "SIGKILL"]),
        pytest.param(0, ["step", 12, "SIGKILL"], marks=pytest.mark.full),
        (1, ["open", r"/21\.saving.*process_1", "SIGKILL"]),
        pytest.param(1, ["step", 12, "SIGSTOP"], marks=pytest.mark.full),
    ],
    ids=["a worker", "host 0", "in the last save", "silently"],
)
def test_one_hosts_death_ends_the_others_within_30_seconds(start, run_dir, victim, fault):
    both = start(2, "--heartbeat-timeout=15", each={victim: {"faults": [fault]}})
    os.waitid(os.P_PID, both[victim].popen.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    died = time.monotonic()
    both[1 - victim].ends(75, -signal.SIGABRT)
    assert time.monotonic() - died < 30
    assert steps(run_dir)[-1] in (7, 10, 20)
    if victim == 1 and fault[2] == "SIGKILL" and fault[0] == "step":
        assert both[0].popen.returncode == 75
        assert "No answer from host 1" in both[0].err
        assert ending(run_dir, 1)["reason"] == "another host was lost"


@pytest.mark.parametrize(
    ("host", "point"),
    [
        pytest.param(0, ["step", 9], marks=pytest.mark.full),
        (1, ["step", 9]),
        pytest.param(0, ["os.rename", r"/5\.saving$"], marks=pytest.mark.full),
    ],
    ids=["on host 0", "on host 1", "in a save"],
)
def test_an_error_is_not_taken_for_a_lost_host_whatever_its_words(start, run_dir, host, point):
    text = "gloo.example: Connection reset by peer"
    both = start(2, each={host: {"faults": [[*point, f"raise {text}"]]}}).ends(1)
    assert text in both[host].err
    assert f"host {host}: RuntimeError('{text}')" in both[1 - host].err
    assert "was lost" not in both[0].err + both[1].err
    reason = "host 1: " * host + f"RuntimeError('{text}')"
    assert [ending(run_dir, 1)[key] for key in ("outcome", "reason")] == ["failed", reason]


@pytest.mark.full
@pytest.mark.parametrize("host", [0, 1])
def test_a_host_may_stall_for_twenty_seconds(start, host):
    both = start(2, each={host: {"faults": [["step", 12, "SIGSTOP"]]}})
    os.waitid(os.P_PID, both[host].popen.pid, os.WSTOPPED | os.WNOWAIT)
    time.sleep(20)
    both[host].send(signal.SIGCONT)
    both.ends(0)
