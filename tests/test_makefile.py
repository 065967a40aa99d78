"""What each target installs and runs. The Python in `.venv` is a stand-in that logs its calls."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support.runs import ROOT
from tests.tpu.cloud import write_program

pytestmark = pytest.mark.process

PROGRAMS = ["bin/pip", "bin/python", "bin/jaxresume", "schedulers/bin/python", "seaweedfs/bin/weed"]
STAND_IN = 'echo "$*" >>calls; [[ -z $FAILS || ! "$*" =~ $FAILS ]]'


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "tests/schedulers", tmp_path / "tests/schedulers")
    for name in PROGRAMS:
        (tmp_path / ".venv" / name).parent.mkdir(parents=True, exist_ok=True)
        write_program(tmp_path / ".venv" / name, STAND_IN)

    def make(*arguments, fails=""):
        (tmp_path / "calls").write_text("")
        options = {"env": {"PATH": os.environ["PATH"], "FAILS": fails}, "text": True}
        ended = subprocess.run(["make", *arguments], cwd=tmp_path, capture_output=True, **options)
        ended.calls = (tmp_path / "calls").read_text()
        ended.installed = re.findall(r"--editable (\S+)", ended.calls)
        return ended

    return make


def test_the_demo_installs_no_extra_and_the_tests_then_get_theirs(make):
    assert make("demo").installed == ["."]
    assert make("test").installed == [".[dev]"]
    assert make("demo").calls == "train configs/demo.yaml\n"


def test_a_failed_benchmark_is_named_after_all_have_run(make):
    failed = make("bench", "BENCHMARKS=a b c", fails="/[ab].py")
    assert failed.installed == [".[bench]"]
    assert re.findall(r"benchmarks/(\w).py", failed.calls) == ["a", "b", "c"]
    assert failed.returncode != 0
    assert "These benchmarks failed: a b\n" in failed.stderr
    assert make("bench", "BENCHMARKS=a b c").returncode == 0


def test_the_full_tests_run_without_the_tpu_compiler(make):
    first = make("test-full", fails="tpu")
    assert (first.returncode, first.installed) == (0, [".[dev]", ".[full]", ".[tpu]"])
    assert "The TPU compiler could not be installed" in first.stdout
    assert "-m pytest" in first.calls
    second = make("test-full")
    assert second.installed == [".[tpu]"]
    assert "could not be installed" not in second.stdout
    assert make("test-full").installed == []
