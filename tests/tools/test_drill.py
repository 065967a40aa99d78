import json

import pytest

from jaxresume.errors import Refused
from jaxresume.tools.drill.drill import drill
from jaxresume.tools.drill.trace import Seen, Trace, first_fault, first_fault_up_to_rounding
from tests.support.configs import write_config
from tests.support.runs import ROOT, on_disk
from tests.test_fashion_mnist import needs_fashion_mnist

process, full = pytest.mark.process, pytest.mark.full


@process
def test_a_sound_config_passes_and_its_run_is_untouched(processes, job, tmp_path):
    before = on_disk(job.baseline)
    scratch = tmp_path / "not/there/yet"
    command = ["drill", job.config, "train.steps=99", "--json", f"--scratch={scratch}"]
    done = processes.jaxresume(*command).ends(0)
    assert "train.steps=99 has no effect" in done.err
    verdict = json.loads(done.out)
    assert verdict["passed"]
    names = " ".join(check["name"] for check in verdict["checks"])
    assert all(word in names for word in ("SIGTERM", "epoch's end", "is saved", "flipped"))
    assert on_disk(job.baseline) == before
    assert not list(scratch.iterdir())


def test_a_scratch_folder_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(Refused, match="Cannot read the config"):
        drill(tmp_path / "none.yaml", scratch="~/new")
    assert (tmp_path / "new").is_dir()


def test_what_a_drill_could_not_follow_is_refused(tmp_path):
    (tmp_path / "file").touch()
    cases = {"it is a file": tmp_path / "file", "a local folder": "gs://bucket/scratch"}
    for message, scratch in cases.items():
        with pytest.raises(Refused, match=message):
            drill({}, scratch=scratch)
    with pytest.raises(Refused, match="at most 16 counts"):
        drill({}, devices=[1, 2] * 9)


@process
@full
@pytest.mark.parametrize(
    "name", ["demo", "own_task", pytest.param("fashion_mnist", marks=needs_fashion_mnist)]
)
def test_the_shipped_cpu_configs_pass(processes, name):
    assert processes.jaxresume("drill", f"configs/{name}.yaml").ends(0).out.startswith("PASSED")


@process
@full
@pytest.mark.parametrize("fixed", [False, True])
def test_across_device_counts(job, fixed):
    overrides = [f"train.fixed_reduction={fixed}", "train.microbatch_size=4"]
    verdict = drill(job.config, overrides, devices=[1, 4, 2])
    assert verdict.passed
    assert verdict.checks[-1].name.startswith("on 2 devices, to step 16")
    assert ("same bits" in verdict.checks[-1].name) == fixed


@process
@pytest.mark.parametrize(
    ("fault", "cause", "checks", "words"),
    [
        ("generator", "data", 3, "global generator"),
        ("counter", "state", 3, "outside the state"),
        pytest.param("source", "data", 1, "source changes between launches", marks=full),
        pytest.param("chance", "step", 1, "not deterministic", marks=full),
    ],
)
def test_a_planted_fault_is_named(processes, tmp_path, fault, cause, checks, words):
    task = {"name": f"{ROOT}/tests/support/planted.py:make_task", "fault": fault}
    config = write_config(tmp_path, {"task": task, "data": {"batch_size": 8}})
    verdict = json.loads(processes.jaxresume("drill", config, "--json").ends(1).out)
    assert (verdict["passed"], verdict["cause"], len(verdict["checks"])) == (False, cause, checks)
    assert words in verdict["detail"]
    stopped_at = int(verdict["checks"][1]["name"].split()[-1]) if checks > 1 else 0
    assert verdict["step"] == stopped_at + 1


def trace(*points):
    return Trace({"records": 1}, {point.step: point for point in points})


def test_a_restore_that_differs_is_the_states_fault():
    baseline = trace(Seen(3, {"w": "a"}, {"x": "1"}, "1.0"))
    restored = trace(Seen(3, {"w": "b"}))
    assert first_fault(baseline, trace(Seen(3, {"w": "a"})), resumed=True) is None
    assert first_fault(baseline, restored, resumed=True).cause == "state"
    assert first_fault_up_to_rounding(baseline, restored, before=baseline).cause == "state"


@pytest.mark.parametrize(
    ("batch", "loss", "cause"), [("1", "1.0001", None), ("1", "1.5", "step"), ("2", "1.0", "data")]
)
def test_between_device_counts_only_rounding_may_differ(batch, loss, cause):
    baseline = trace(Seen(1, {"w": "a"}, {"x": "1"}, "1.0"))
    fault = first_fault_up_to_rounding(
        baseline, trace(Seen(1, {"w": "b"}, {"x": batch}, loss)), None
    )
    assert getattr(fault, "cause", None) == cause
