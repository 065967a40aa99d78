"""Signals, pauses and orphans. The supervisor is real, and its children do as they are told."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.bucket import until
from tests.support.runs import ROOT

pytestmark = pytest.mark.process

KILL = "signal.raise_signal(signal.SIGKILL)"


@pytest.fixture
def supervisor(processes, tmp_path):
    config = {"run_dir": "run", "task": {"name": "mlp"}, "data": {"batch_size": 8}}
    (tmp_path / "config.yaml").write_text(json.dumps({**config, "train": {"steps": 9}}))

    def start(limit, *texts, prefix=("setsid", "env", "--default-signal"), **env):
        arguments = ("-m", "tests.restarts.scripted", "config.yaml", limit, *texts)
        env = {"PYTHONPATH": str(ROOT), **env}
        return processes.python(*arguments, cwd=tmp_path, env=env, prefix=prefix)

    return start


def holding(job):
    found = job.until(lambda: re.search(r"holding (\d+)\n", job.out)).out
    return psutil.Process(int(re.search(r"holding (\d+)", found)[1]))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def starts(folder):
    return len((folder / "starts").read_text())


def test_it_goes_on_while_there_are_new_checkpoints(supervisor, tmp_path):
    job = supervisor(1, f"save(5); {KILL}", "save(9); sys.exit(1)", KILL).ends(1)
    assert job.err.splitlines() == [
        "warning: training was killed by SIGKILL; restart 1 in 1s (1 of at most 1 with no new "
        "checkpoint)",
        "warning: training exited with code 1; restart 2 in 1s (1 of at most 1 with no new "
        "checkpoint)",
        "error: Giving up: training was killed by SIGKILL, after 1 restart in a row with no new "
        "checkpoint. Fix the cause, or raise --restarts.",
    ]


def test_a_restart_keeps_the_time_limit_and_waits_less_for_other_hosts(supervisor):
    show = "print(supervised.start_time(), os.getenv('JAXRESUME_JOIN_TIMEOUT'), flush=True)"
    lost = "supervised.tell(supervised.Event.LOST_PEER); sys.exit(75)"
    began, first, began_again, second = supervisor(1, f"{show}; {lost}", show).ends(0).out.split()
    assert (began, first, second) == (began_again, "None", "600")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_arrives_once_and_no_restart_follows(supervisor, tmp_path, send, number):
    job = supervisor(3, "print_signals(); hold(); sys.exit(1)", "")
    child = holding(job)
    # While the supervisor is frozen, a signal that came directly would not merge with its own.
    job.send(signal.SIGSTOP)
    send(job.popen.pid, number)
    child.send_signal(signal.SIGUSR2)
    job.until(lambda: f"got {signal.SIGUSR2:d}" in job.out).send(signal.SIGCONT)
    job.until(lambda: f"got {number:d}\n" in job.out).send(signal.SIGUSR1)
    job.until(lambda: f"got {signal.SIGUSR1:d}" in job.out)
    (tmp_path / "go").touch()
    assert job.ends(1).out.count(f"got {number:d}\n") == 1
    assert (job.err, starts(tmp_path)) == ("", 1)


def test_a_stop_request_outranks_a_signal_that_cuts_its_save_short(supervisor):
    asked = "supervised.tell(supervised.Event.STOP_REQUEST)"
    job = supervisor(3, f"{asked}; signal.signal(signal.SIGTERM, signal.SIG_DFL); hold()")
    holding(job)
    assert "while the run was stopping" in job.send(signal.SIGTERM).ends(3).err


def test_a_request_to_save_and_an_ignored_signal_are_no_stop(supervisor, tmp_path):
    job = supervisor(1, "print_signals(); hold(); sys.exit(1)", "", prefix=["nohup"])
    holding(job)
    job.send(signal.SIGHUP).send(signal.SIGUSR1).until(lambda: "got" in job.out)
    (tmp_path / "go").touch()
    job.ends(0)


def test_a_stop_signal_ends_the_pause(supervisor, tmp_path):
    job = supervisor(9, *[KILL] * 9)
    job.until(lambda: "restart 2 in 2s" in job.err).send(signal.SIGTERM).ends(75)
    assert starts(tmp_path) == 2


def test_a_stop_signal_ends_a_listing_that_hangs(supervisor, tmp_path):
    job = supervisor(1, "os.remove('config.yaml'); os.mkfifo('config.yaml'); hold(); sys.exit(1)")
    child = holding(job)
    (tmp_path / "go").touch()
    job.until(lambda: set(psutil.Process(job.popen.pid).children()) - {child})
    job.send(signal.SIGTERM).ends(75)


def test_a_listing_that_fails_is_reported_and_is_no_progress(supervisor):
    err = supervisor(1, "os.remove('config.yaml'); sys.exit(1)", "sys.exit(1)").ends(1).err
    assert "cannot be listed, so none counts as new: Cannot read the config" in err
    assert "Giving up" in err


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_killed_supervisor_leaves_no_orphan(supervisor, platform):
    job = supervisor(3, "hold()", PLATFORM=platform)
    child = holding(job)
    job.send(signal.SIGKILL)
    until(lambda: is_gone(child))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2])
def test_the_workers_of_a_crashed_child_are_killed(supervisor, number):
    as_after_a_hang = "signal.signal(signal.SIGUSR2, lambda *_: os._exit(1))"
    job = supervisor(1, f"{as_after_a_hang}; time.sleep(600) if os.fork() else hold()", "")
    worker = holding(job)
    worker.parent().send_signal(number)
    job.ends(0)
    until(lambda: is_gone(worker))


def test_ctrl_z_suspends_training_too(supervisor, tmp_path):
    # A job of a shell is a process group in the shell's session.
    job_control = "import os, sys; os.setpgid(0, 0); os.execv(sys.argv[1], sys.argv[1:])"
    prefix = ["env", "--default-signal", sys.executable, "-c", job_control]
    job = supervisor(1, "hold()", prefix=prefix)
    both = [holding(job), psutil.Process(job.popen.pid)]
    job.send(signal.SIGTSTP)
    until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both))
    (tmp_path / "go").touch()
    job.send(signal.SIGCONT).ends(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("/dev/stdin --restarts=2", "can be read only once"), ("a --restarts=-1", "Invalid value")],
)
def test_a_mistake_is_refused_without_jax(arguments, message):
    command = [sys.executable, "-X", "importtime", "-m", "jaxresume", "train", *arguments.split()]
    ended = subprocess.run(command, input="", capture_output=True, text=True, cwd=ROOT)
    assert ended.returncode == 2
    assert message in ended.stderr
    assert not re.search(r"\| +(jax|numpy)$", ended.stderr, re.MULTILINE)
