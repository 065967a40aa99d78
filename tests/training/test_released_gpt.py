"""A run of `gpt` that version 0.1.0 began keeps its formulas, and a new run gets faster ones."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import jaxresume as jr
from jaxresume.job import prepare
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.tools.compare import compare
from jaxresume.tools.fork import fork
from tests.support import released_gpt, released_runs
from tests.support.runs import ROOT, assert_same_run, bits, history

RELEASE = "ce8ad25"
OLD, NEW = {"attention": "xla", "loss": "whole"}, {"attention": "auto", "loss": "pieces"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/gpt-0.1", tmp_path / "copy"))


def formulas(run, *overrides):
    task = prepare("config.json", [f"run_dir={run}", *overrides]).config.task
    return {"attention": task.attention, "loss": task.loss}


def test_it_goes_on_with_the_released_formulas_to_the_bit(stored, caplog):
    """The last bits depend on the processor and on JAX, so the old code runs here as well."""
    shutil.copytree("saved", "old-code")
    task = f"task.name={released_gpt.__file__}:make_task"
    old = jr.train("config.json", ["run_dir=old-code", task], allow_change=["task"])
    resumed = jr.train("config.json")
    assert bits(resumed.state) == bits(old.state)
    expected = json.loads(Path("expected.json").read_text())["history"]
    assert [row["loss"] for row in history("saved")] == pytest.approx(
        [row["loss"] for row in expected], rel=1e-4
    )
    assert RunDirectory("saved").latest().changes == []
    assert "this run keeps task.attention=xla and task.loss=whole" in caplog.text
    assert "does not use the data's loss_mask" in caplog.text
    assert formulas("saved") == OLD


def test_compare_takes_a_key_that_the_release_did_not_record_for_its_default(stored):
    with pytest.raises(ZeroDivisionError):
        jr.train("config.json", ["run_dir=unsaved", "log.peak_flops=5"], on_step=lambda _: 1 / 0)
    for a, b, peaks in (("saved", "unsaved", (None, 5)), ("unsaved", "saved", (5, None))):
        found = compare(a, b)
        assert found.config == {"log.peak_flops": peaks}
        assert "devices" in found.environment
        assert not {"backend", "PJRT_NPROC", "jax_enable_x64"} & found.environment.keys()


def test_it_keeps_its_way_with_stacked_layers_and_its_reduction(stored):
    configs = [prepare("config.json", [f"run_dir={x}"]).config for x in ("saved", "new")]
    assert [config.optimizer.layer_by_layer for config in configs] == [False, True]
    assert [config.train.reduction_version for config in configs] == [1, 2]


def test_so_do_a_run_that_never_saved_a_fork_and_a_run_that_has_only_checkpoints(stored):
    fork("saved", "fork", 3)
    shutil.copytree("saved/checkpoints", "bare/checkpoints")
    shutil.copytree("saved", "damaged")
    Path("damaged/attempts/1/attempt.json").write_text("{")
    for run in ("unsaved", "fork", "bare", "damaged"):
        assert formulas(run) == OLD


def test_a_new_run_gets_the_new_formulas_also_from_an_old_runs_weights(stored):
    assert formulas("new") == formulas("new", "init_from=saved") == NEW
    assert formulas("new", "task.attention=xla") == {**NEW, "attention": "xla"}


@pytest.mark.full
def test_an_old_run_changes_its_formulas_only_with_consent_and_then_keeps_the_new(stored):
    with pytest.raises(jr.Refused, match=r'task\.loss: "whole" -> "pieces"'):
        jr.train("config.json", ["task.loss=pieces"])
    jr.train("config.json", ["task.loss=pieces"], allow_change=["task.loss"])
    assert formulas("saved") == {**OLD, "loss": "pieces"}


def test_a_folder_in_which_another_task_never_saved_starts_a_new_run(stored):
    record = Path("unsaved/attempts/1/attempt.json")
    record.write_text(record.read_text().replace('"gpt"', '"mlp"'))
    assert formulas("unsaved") == NEW


@pytest.mark.full
@pytest.mark.process
def test_the_released_code_begins_and_this_code_ends_on_its_bits(tmp_path, processes):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "jaxresume"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"The history of the repository, with commit {RELEASE}, is not here.")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    runs = tmp_path / "runs"
    released = {"PYTHONPATH": os.fspath(tmp_path)}
    processes.python(released_runs.__file__, runs, devices=2, env=released).ends(0)
    assert "task.loss" not in RunDirectory(runs / "saved").latest().conditions.settings
    fork(runs / "saved", runs / "fork", 3)
    script = (
        "import json, jaxresume as jr\n"
        "for run in ('saved', 'unsaved'): jr.train('config.json', [f'run_dir={run}'])\n"
        "print(json.dumps(jr.train('config.json', ['run_dir=fork', 'eval.prompt=abc']).sample))"
    )
    ours = {"PYTHONPATH": os.fspath(ROOT)}
    printed = processes.python("-c", script, devices=2, cwd=runs, env=ours).ends(0).out
    assert json.loads(printed) == json.loads((runs / "expected.json").read_text())["sample"]
    for run in ("saved", "unsaved", "fork"):
        assert_same_run(runs / run, runs / "baseline")
