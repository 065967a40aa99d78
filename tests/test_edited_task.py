"""Under the trainer, an edit between a stop and its resume is found, and nothing else is."""

import json
import shutil
import sys

import pytest

import jaxresume as jr
from jaxresume.training import step_code
from tests.run.test_strict import consents, verdicts
from tests.support import hosts
from tests.support.configs import train_until, write_config
from tests.support.editable import config_for, write_task
from tests.support.runs import assert_same_run, on_disk

RELU_TO_TANH = ("jax.nn.relu", "jax.nn.tanh")
full = pytest.mark.full


def forget_the_layers():
    sys.modules.pop("edited_layers", None)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    config = config_for(tmp_path_factory.mktemp("stopped"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        train_until(1, config)
    forget_the_layers()
    return config


@pytest.fixture
def resume(stopped, run_dir, tmp_path, monkeypatch):
    """Resumes a copy of the stopped run, with its files in another folder."""
    shutil.copytree(stopped["run_dir"], run_dir)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def resume(*overrides, edits=(), **options):
        name = write_task(tmp_path / "moved", *edits)
        try:
            jr.train(stopped, [f"run_dir={run_dir}", f"task.name={name}", *overrides], **options)
        finally:
            forget_the_layers()

    return resume


@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (RELU_TO_TANH, "the model or the loss computes something else .new operations: .*tanh"),
        (("gradient * 0.5", "gradient * 0.25"), "the model or the loss computes"),
        (("momentum=0.9", "momentum=0.8"), ": the task's optimizer computes"),
        (("456] = 1.0", "456] = 2.0"), "closes over an array with other values"),
        pytest.param(("* 0.75", "* 0.76"), "the model or the loss computes", marks=full),
    ],
    ids=["imported module", "backward rule", "optimizer", "large array", "constant"],
)
def test_strict_refuses_an_edit(edit, finding, resume, run_dir):
    before = on_disk(run_dir)
    with pytest.raises(jr.Refused, match=finding):
        resume(edits=[edit])
    assert on_disk(run_dir) == before


def test_comments_names_and_a_new_folder_cost_no_second_trace(resume, run_dir, monkeypatch):
    monkeypatch.setattr(step_code.TrainerCode, "parts", None)
    names = [("hidden", "values"), ("activate", "bend"), ("logits", "scores"), ("Net", "Model")]
    resume("train.steps=8", edits=[("import jax", "# A comment.\n\nimport jax"), *names])
    assert verdicts(run_dir) == [None, "same"]


@pytest.mark.parametrize(
    "key",
    [
        "mesh.fsdp=2",
        pytest.param("optimizer.learning_rate=0.002", marks=full),
        pytest.param("train.microbatch_size=4", marks=full),
        pytest.param("data.batch_size=8", marks=full),
    ],
)
def test_a_key_that_changes_the_step_hides_no_edit_and_fakes_none(key, resume, run_dir):
    allowed = [key.partition("=")[0]]
    with pytest.raises(jr.Refused, match="code has changed"):
        resume(key, edits=[RELU_TO_TANH], allow_change=allowed)
    resume(key, allow_change=allowed)
    assert verdicts(run_dir) == [None, "same"]


@full
def test_a_consented_argument_of_the_task_is_no_edit(resume, run_dir, caplog):
    resume("task.scale=2.0", allow_change=["task.scale"])
    assert "not compared: its trace depends on task.scale" in caplog.text
    assert [key for key, _ in consents(run_dir)] == ["task.scale"]


@full
@pytest.mark.parametrize(
    ("edits", "verdict"), [([], "same"), ([RELU_TO_TANH], "not compared")], ids=["same", "other"]
)
def test_another_trainer_is_not_taken_for_an_edit(edits, verdict, resume, run_dir, monkeypatch):
    monkeypatch.setattr(step_code, "_digest_of_the_trainer", lambda: "a later one")
    monkeypatch.setattr("optax.tree.norm", lambda tree: sum(map(abs, tree["up"]["bias"])))
    resume(edits=edits)
    assert verdicts(run_dir) == [None, verdict]


@full
@pytest.mark.parametrize(
    "task",
    [
        {"name": "gpt", "layers": 1, "heads": 2, "width": 16, "dropout": 0.1},
        {"name": "llama", "layers": 2, "heads": 2, "kv_heads": 2, "width": 16, "hidden": 32},
    ],
    ids=lambda task: task["name"],
)
def test_a_built_in_model_with_lora_is_the_same_on_another_mesh(task, run_dir, tmp_path, caplog):
    (tmp_path / "text.txt").write_text("Any text will do for this. " * 200)
    config = {
        "run_dir": str(run_dir),
        "task": task,
        "data": {"train": str(tmp_path / "text.txt"), "batch_size": 4, "sequence_length": 16},
        "train": {"steps": 12, "strict": True, "lora": {"rank": 2}},
    }
    train_until(1, config)
    jr.train(config, ["mesh.tensor=2"])
    assert verdicts(run_dir) == [None, "same"]
    assert "cannot be traced" not in caplog.text


@full
def test_a_loss_that_needs_its_mesh_is_compared_on_that_mesh(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    config = config_for(tmp_path)
    needs_its_mesh = ("* 0.75", "* 0.75 + 0 * jax.lax.axis_index('data')")

    def launch(step, *overrides, edits=()):
        write_task(tmp_path / "code", needs_its_mesh, *edits)
        fixed = ("train.fixed_reduction=true", "train.microbatch_size=4")
        try:
            train_until(step, config, *fixed, *overrides)
        finally:
            forget_the_layers()

    launch(1)
    launch(6)
    assert caplog.text.count("cannot be traced apart from its mesh") == 1
    with pytest.raises(jr.Refused, match=r"the step computes something else.*tanh"):
        launch(12, edits=[RELU_TO_TANH])
    launch(12, "mesh.fsdp=2")
    assert verdicts(tmp_path / "run") == [None, "same", "not compared"]


@full
@pytest.mark.process
def test_the_command_in_new_processes_on_other_devices(processes, tmp_path):
    config, run = write_config(tmp_path, config_for(tmp_path)), tmp_path / "run"
    processes.train(config, f"run_dir={tmp_path}/baseline").ends(0)
    processes.train(config, faults=[["step", 2, "SIGTERM"]], env={"PYTHONHASHSEED": "1"}).ends(75)
    edited = f"task.name={write_task(tmp_path / 'edited', RELU_TO_TANH)}"
    assert "--allow-change step.code" in processes.train(config, edited, devices=2).ends(2).err
    shutil.copytree(run, tmp_path / "copy")
    processes.train(config, env={"PYTHONHASHSEED": "2"}, cwd=tmp_path / "code").ends(0)
    assert_same_run(run, tmp_path / "baseline")
    lenient = (edited, f"run_dir={tmp_path}/copy", "train.strict=false")
    assert "NOT EXACT" in processes.train(config, *lenient).ends(0).err
    shown = json.loads(processes.jaxresume("status", tmp_path / "copy", "--json").ends(0).out)
    assert shown["attempts"][1]["code"]["verdict"] == "changed"


@full
@pytest.mark.process
def test_all_hosts_decide_alike(processes, loopback_only, tmp_path):
    config = write_config(tmp_path, config_for(tmp_path))
    edited = f"task.name={write_task(tmp_path / 'edited', RELU_TO_TANH)}"

    def two_hosts(*overrides, **options):
        return hosts.start(processes, loopback_only, 2, config, *overrides, **options)

    one_is_stale = {"each": {1: {"overrides": [edited]}}}
    assert "hosts run different code" in two_hosts(**one_is_stale).ends(2)[0].err
    processes.train(config, faults=[["step", 2, "SIGTERM"]]).ends(75)
    assert "code has changed" in two_hosts(edited).ends(2)[0].err
    lenient = two_hosts("train.strict=false", **one_is_stale).ends(2)
    assert "hosts run different code" in lenient[0].err
    two_hosts().ends(0)
    assert verdicts(tmp_path / "run") == [None, "same"]
