"""Grain's and PyTorch's worker processes, under real signals."""

import json

import psutil
import pytest

from tests.support.runs import assert_same_run, steps

pytestmark = [pytest.mark.process, pytest.mark.full]


def assert_ended(pids):
    assert len(pids) == 2
    workers = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    _, left = psutil.wait_procs(workers, timeout=20)
    left = [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in left:
        worker.kill()
    assert left == []


@pytest.mark.parametrize("library", ["grain", "torchdata"])
def test_workers_outlast_a_signal_to_the_job_and_not_a_kill(library, processes, tmp_path):
    pytest.importorskip(library)

    def launch(name, *arguments):
        script = "tests.pipelines.workers_loop"
        return processes.python("-m", script, tmp_path / name, library, *arguments, fresh=True)

    launch("whole").ends(0)
    stopped = launch("run", "SIGTERM", 3).ends(75)
    assert_ended([*map(int, stopped.out.split())])
    assert "Traceback" not in stopped.err
    assert steps(tmp_path / "run") == [3]
    saved = json.loads((tmp_path / "run/checkpoints/3/manifest.json").read_text())
    assert saved["run"]["next_batch"]
    assert_ended([*map(int, launch("run", "SIGKILL", 7).ends(-9).out.split())])
    launch("run").ends(0)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_more_grain_workers_at_a_resume_are_refused(processes, run_dir):
    def launch(*arguments):
        script = "tests.pipelines.workers_loop"
        return processes.python("-m", script, run_dir, *arguments, fresh=True)

    launch("grain", "SIGTERM", 3).ends(75)
    assert "Refused: The pipeline could not load its state" in launch("grain, 3").ends(1).err
