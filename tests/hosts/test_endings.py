"""How the hosts of a loop of one's own end, when they do not all end alike."""

import json
import signal

import pytest

from tests.support import hosts
from tests.support.runs import ending, saves

pytestmark = pytest.mark.process

QUICK = {"heartbeat_timeout": 15}
SLOW = 22  # seconds, which is longer than that


@pytest.fixture
def follow(processes, loopback_only):
    def start(*plans, count=2, timeouts=None):
        arguments = (json.dumps(timeouts or {}), json.dumps(plans, default=str))
        script = "tests.hosts.scripted_loop"
        return hosts.start_script(processes, loopback_only, count, script, *arguments)

    return start


def test_finish_on_any_host_ends_all_at_one_step_saved(follow, tmp_path):
    # Each epoch of five steps ends with a save and an evaluation.
    cases = [
        ({"step 2": ["all", "finish"]}, [2]),
        ({"step 2": [0, "finish"]}, [3]),
        ({"step 5": [1, "finish"]}, [5]),
        ({"evaluation 5": [1, "finish"]}, [5]),
        # Host 0 acts on these after step 2, but a checkpoint of it would not know of the call.
        ({"step 1": [0, "SIGUSR1"], "step 2": [1, "finish"]}, [3]),
        ({"step 1": [0, "SIGTERM"], "step 2": [1, "finish"], "evaluates": False}, [3]),
    ]
    plans = [(tmp_path / str(number), plan) for number, (plan, _) in enumerate(cases)]
    both = follow(*plans, *((directory, {"evaluates": False}) for directory, _ in plans)).ends(0)
    for (directory, _), (_, saved) in zip(plans, cases, strict=True):
        assert (saves(directory), ending(directory, 1)["outcome"]) == (saved, "finished")
        for host in both:
            assert host.err.count(f"ended {directory} at {saved[-1]}\n") == 2


@pytest.mark.full
def test_hosts_wait_for_a_slow_one_and_keep_their_exit_code(follow, tmp_path):
    slow_tracker = {"tracker exit": [0, SLOW]}
    plans = {
        0: {"after": [0, SLOW]},
        75: {"step 2": [1, "SIGTERM"], **slow_tracker},
        3: {"step 2": [0, "stop"], "epochs": 10**6, **slow_tracker},
    }
    jobs = {c: follow((tmp_path / str(c), plan), timeouts=QUICK) for c, plan in plans.items()}
    for code, both in jobs.items():
        both.ends(code)
    assert "Waiting for host 0 to end" in jobs[0][1].err


@pytest.mark.full
@pytest.mark.parametrize("faults", [[], [["step", 2, "SIGTERM"]]])
def test_the_train_command_waits_for_a_slow_tracker(start, tmp_path, faults):
    (tmp_path / "slow.py").write_text(
        "import contextlib, time\n"
        "@contextlib.contextmanager\n"
        "def track(run):\n"
        "    try:\n"
        "        yield lambda *_: None\n"
        "    finally:\n"
        f"        time.sleep({SLOW})\n"
    )
    options = (f"log.tracker={tmp_path}/slow.py:track", "train.steps=5", "data.eval=null")
    start(2, *options, "--heartbeat-timeout=15", faults=faults).ends(75 if faults else 0)


@pytest.mark.full
def test_the_wait_at_the_end_has_a_limit_and_notices_a_death(follow, tmp_path):
    stuck = follow((tmp_path / "a", {"after": [1, 600]}), timeouts={"exit_timeout": 1})
    dead = follow((tmp_path / "b", {"after": [1, "SIGKILL"]}), timeouts=QUICK)
    assert "Waited 1 seconds for host 1 to end" in stuck[0].ends(1).err
    dead[0].ends(-signal.SIGABRT)


@pytest.mark.full
def test_a_bug_on_one_of_three_hosts_is_named_and_ends_all(follow, run_dir):
    three = follow((run_dir, {"step 7": [2, "raise a bug"]}), count=3).ends(1)
    assert ending(run_dir, 1)["reason"] == "host 2: RuntimeError('a bug')"
    assert (ending(run_dir, 1)["outcome"], saves(run_dir)) == ("failed", [5])
    assert all("a bug" in host.err for host in three)
    assert "the tracker is closed" in three[0].err


@pytest.mark.full
@pytest.mark.parametrize(
    ("plan", "codes", "message"),
    [
        ({"before": [1, "raise a bug"]}, [1, 1], "host 1: RuntimeError('a bug')"),
        ({"evaluation 5": [1, "raise a bug"]}, [1, 1], "host 1: RuntimeError('a bug')"),
        ({"step 2": [1, "exit"]}, [1, 0], "host 1: its program ended while the others went on"),
        ({"step 5": [1, "FSIZE"]}, [1, 1], "Could not save step 5"),
        ({"step 2": [1, "SIGKILL"]}, [75, -signal.SIGKILL], "No answer from host 1"),
        ({"step 2": ["all", "raise a bug"], "catch": True}, [0, 0], "the tracker is closed"),
        ({"after": ["all", "shutdown", 1]}, [0, 0], "ended"),
    ],
)
def test_no_host_is_left_waiting(follow, run_dir, plan, codes, message):
    both = follow((run_dir, plan))
    for host, code in zip(both, codes, strict=True):
        host.ends(code)
    assert message in both[0].err
