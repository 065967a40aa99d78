"""The shipped config reaches published accuracy, though it is killed on the way."""

import os
import signal
import time

import pytest

from tests.support.runs import history, lines

needs_fashion_mnist = pytest.mark.skipif(
    not os.path.isdir("/usr/share/datasets/fashion-mnist"),
    reason="needs Debian's dataset-fashion-mnist",
)


@pytest.mark.full
@pytest.mark.process
@needs_fashion_mnist
def test_92_percent_after_three_kills(processes, run_dir):
    began = time.monotonic()
    for step in (1100, 2500, 4100, None):
        faults = [["step", step, "SIGKILL"]] if step else None
        process = processes.train("configs/fashion_mnist.yaml", f"run_dir={run_dir}", faults=faults)
        assert process.popen.wait(3600) == (-signal.SIGKILL if step else 0), process.err
    accuracy = history(run_dir)[-1]["eval"]["accuracy"]
    print(f"test accuracy {accuracy:.4f} after {time.monotonic() - began:.0f} s")
    assert {row["replay"] for row in lines(run_dir, "history") if "replay" in row} == {"identical"}
    assert accuracy >= 0.92
