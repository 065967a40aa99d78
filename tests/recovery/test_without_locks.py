"""The real commands, in processes for which the kernel has no file locks at all."""

import json
import os
import signal

import pytest

from tests.support import no_locks
from tests.support.runs import assert_same_run, lines, saves, steps

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(not no_locks.AVAILABLE, reason="it takes Linux on x86-64 or ARM64"),
]


def without_locks(error="ENOSYS"):
    return {"prefix": no_locks.prefix(error), "env": {}}


def test_a_killed_run_resumes_at_once_and_ends_on_the_baseline(job, train, run_dir):
    train(faults=[["step", 12, "SIGKILL"]], **without_locks("ENOLCK")).ends(-signal.SIGKILL)
    assert (run_dir / "lock.lease").exists()
    err = train(**without_locks()).ends(0).err
    assert "resuming from step" in err
    assert "waiting" not in err
    assert_same_run(run_dir, job.baseline)


@pytest.mark.full
def test_the_commands_reach_a_run_and_export_it(train, processes, run_dir, tmp_path):
    def command(*arguments):
        return processes.jaxresume(*arguments, **without_locks()).ends(0).out

    endless = ("train.epochs=100000", "checkpoint={every_steps: null, every_epochs: null}")
    trainer = train(*endless, faults=[["step", None, 0.05]], **without_locks())
    trainer.until(lambda: lines(run_dir, "history"))
    assert (
        f"process {trainer.popen.pid} on"
        in json.loads(command("status", run_dir, "--json"))["holder"]
    )
    assert command("save", run_dir) == f"saved step {saves(run_dir)[0]}\n"
    answer = json.loads(command("stop", run_dir, "--json"))
    trainer.ends(3)
    assert answer == {"attempt": 1, "step": steps(run_dir)[-1], "outcome": "stopped"}
    assert json.loads(command("status", run_dir, "--json"))["holder"] is None
    command("restore", run_dir, "--out", tmp_path / "export")
    command("diff", run_dir, tmp_path / "export")
    command("fork", run_dir, tmp_path / "fork", "--step", answer["step"])
    assert steps(tmp_path / "fork") == steps(run_dir)[-1:]
    assert "lock.lease" not in os.listdir(tmp_path / "fork")
