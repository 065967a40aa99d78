"""The script behind `make gpu-check`, at the size that runs on a CPU."""

import re

import pytest

pytestmark = [pytest.mark.full, pytest.mark.process]


def test_it_times_each_mode_and_drills_a_resume(processes):
    check = processes.python("benchmarks/gpu.py", "--tiny", "speed", "gemm", "resume")
    assert check.popen.wait(1200) == 0, check.out + check.err
    assert len(re.findall(r"\d\) tokens/s; no MFU", check.out)) == 5
    assert re.search(r"ratio .* target >= 0\.9: ", check.out)
    assert "ok      the history and the evaluations are the baseline's" in check.err


def test_a_mode_that_fails_fails_the_check(processes):
    env = {"XLA_FLAGS": "--no_such_flag"}
    check = processes.python("benchmarks/gpu.py", "--tiny", "gemm", env=env).ends(1)
    assert check.out.count("FAILED: it ended with code") == 2
    assert "Failed: gemm" in check.err


def test_without_a_gpu_it_says_so(processes):
    check = processes.python("benchmarks/gpu.py", env={"CUDA_VISIBLE_DEVICES": "-1"}).ends(1)
    assert "JAX finds no GPU" in check.err
