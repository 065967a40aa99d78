"""A check and the real launch give the same verdict, in the same words."""

import shutil
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.dry_run import Machines
from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.tools.check.check import check
from tests.support.configs import mlp_config, train_until, write_blobs
from tests.support.runs import ROOT, on_disk, steps

HERE = Machines("cpu", 4)

BAD = [
    "optimzer.lr=3",
    "optimizer.lr=3",
    "optimizer.name=adamz",
    "task.hiden=[8]",
    "task.name=mlpp",
    "log.tracker=nowhere.py:track",
    "data.train={folder}/lost.npz",
    "data.eval={folder}/lost.npz",
    "task={{name: gpt}}",
    "mesh.fsdp=3",
    "mesh.tensor=2",
    "data.batch_size=18",
    "train.microbatch_size=2",
    "checkpoint={{keep_best: 1, best_metric: acuracy, best_mode: max}}",
    "checkpoint.best_metric=f1",
    "train.freeze=nothing/*",
    "eval.prompt=hello",
    "data.batch_ramp={{1: 6, 12: 16}}",
    "optimizer.groups=[{{match: nothing}}]",
    "eval.sets={{web: {folder}/lost.npz}}",
]
BAD_IN_A_NEW_RUN = [
    "init_from={folder}/lost",
    "init_from={folder}/run task.hidden=[8]",
    "run_dir={folder}/train.npz",
    "run_dir={folder}/train.npz/run",
    "run_dir={folder}/run/checkpoints/inner",
]
NEEDS_CONSENT = ["optimizer.learning_rate=0.5", "data.batch_size=8", "train.epochs=4"]
NEVER = ["seed=1", "task.hidden=[8]", "data.shuffle=false", "data.train={folder}/other.npz"]
FREE = ["checkpoint.every_steps=4", "mesh={{data: 2, fsdp: 2}}", "init_from={folder}/run"]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A folder with data and a stopped run, and that run's config."""
    folder = tmp_path_factory.mktemp("stopped")
    config = mlp_config(folder)
    write_blobs(folder / "other.npz", 100, seed=5)
    train_until(8, config)
    return folder, config


def verdict(function):
    try:
        return function()
    except Error as error:
        return error.exit_code, error.full_text()


def agree(config, overrides, folder, allow=()):
    """The verdict of both: a refusal, or the step that the launch starts at and its last one."""

    def checked():
        report = check(load(config, overrides), HERE, allow)
        return report.step, report.last_step

    def launched():
        jr.train(config, overrides, allow_change=allow)
        attempt = RunDirectory(load(config, overrides).run_dir).latest()
        return attempt.step, attempt.last_step

    before = on_disk(folder)
    found = verdict(checked)
    assert on_disk(folder) == before
    assert found == verdict(launched)
    return found


def both(stopped, place, changes, resumes, allow=()):
    folder, config = stopped
    if resumes:
        shutil.copytree(folder / "run", place / "run")
    overrides = [word.format(folder=folder) for word in changes]
    return agree({**config, "run_dir": str(place / "run")}, overrides, place, allow)


def is_refusal(found):
    return isinstance(found[1], str)


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("mistake", BAD)
def test_a_mistake(stopped, tmp_path, mistake, resumes):
    assert is_refusal(both(stopped, tmp_path, [mistake], resumes))


@pytest.mark.parametrize("mistake", BAD_IN_A_NEW_RUN)
def test_a_mistake_in_a_new_run(stopped, tmp_path, mistake):
    assert is_refusal(both(stopped, tmp_path, mistake.split(), resumes=False))


@pytest.mark.parametrize("change", NEEDS_CONSENT + NEVER)
def test_a_change(stopped, tmp_path, change):
    allow = [change.partition("=")[0]] * (change in NEVER)
    code, message = both(stopped, tmp_path, [change], True, allow)
    assert code == 2
    assert ("No consent can allow" if change in NEVER else "--allow-change") in message


def test_launches_that_go_ahead(stopped, tmp_path):
    saved = steps(stopped[0] / "run")[-1]
    assert both(stopped, tmp_path / "a", ["init_from={folder}/run"], False) == (0, 21)
    changes = ["train.epochs=4", "init_from={folder}/lost"]
    assert both(stopped, tmp_path / "b", changes, True, ["train.epochs"]) == (saved, 28)


@pytest.mark.full
@settings(max_examples=40)
@given(
    changes=st.lists(st.sampled_from(FREE + NEEDS_CONSENT), max_size=3, unique=True),
    mistakes=st.lists(st.sampled_from(BAD + NEVER + BAD_IN_A_NEW_RUN[:1]), max_size=2),
    allow=st.lists(st.sampled_from(["optimizer", "data.batch_size", "train.epochs", "seed"])),
    resumes=st.booleans(),
)
def test_any_mix(stopped, tmp_path_factory, changes, mistakes, allow, resumes):
    both(stopped, tmp_path_factory.mktemp("mix"), changes + mistakes, resumes, allow)


def test_a_jump_of_the_rate_gets_the_warning_of_the_launch(stopped, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    both(stopped, tmp_path, ["optimizer.learning_rate=0.5"], True, ["optimizer.learning_rate"])
    said = [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]
    checked, launched = (text for text in said if "learning rate" in text)
    assert checked == launched


def test_a_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "images/cat").mkdir(parents=True)
    (tmp_path / "images/cat/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(64))
    monkeypatch.setitem(sys.modules, "PIL", None)
    data = f"data={{train: {tmp_path}/images, batch_size: 4, image_size: 8}}"
    config = mlp_config(tmp_path)
    assert ".[images]" in agree(config, [data], tmp_path)[1]
    remote = Machines("tpu", 4, is_this_one=False, is_remote=True)
    monkeypatch.chdir(tmp_path)
    overrides = [data, "data.train=images", "run_dir=run"]
    assert ".[images]" in check(load(config, overrides), remote).unchecked[0]
    with pytest.raises(jr.Refused, match=r"task\.hiden"):
        check(load(config, [*overrides, "task.hiden=3"]), remote)


def test_evaluation_data_that_the_loss_cannot_take(tmp_path):
    config = {**mlp_config(tmp_path), "task": {"name": "tests.support.task:make_task"}}
    np.savez(config["data"]["eval"], x=np.zeros((8, 6), "float32"))
    with pytest.raises((KeyError, jr.Refused), match="'y'"):
        check(load(config), HERE)


def test_damage_is_reported_and_left_in_place(stopped, tmp_path):
    folder, config = stopped
    run = shutil.copytree(folder / "run", tmp_path / "run")
    *_, older, newest = steps(run)
    (run / f"checkpoints/{newest}/manifest.json").write_text("{")
    overrides = [f"run_dir={run}"]
    assert check(load(config, overrides), HERE).damaged == [newest]
    (run / f"checkpoints/{older}/manifest.json").write_text("{")
    assert "no sound one is left" in agree(config, overrides, tmp_path)[1]


@pytest.mark.full
def test_an_edited_task_in_a_strict_run(tmp_path):
    source, file = (ROOT / "tests/support/task.py").read_text(), tmp_path / "mine.py"
    file.write_text(source)
    config = {**mlp_config(tmp_path), "task": {"name": f"{file}:make_task"}}
    config["train"]["strict"] = True
    train_until(2, config)
    file.write_text(source.replace("jr.Loss(", "jr.Loss(2 * "))
    assert "The step's code has changed" in agree(config, [], tmp_path)[1]
    assert check(load(config), HERE, ["step.code"]).action == "resume"
    on_a_tpu = check(load(config), Machines("tpu", 4, is_this_one=False))
    assert any("whether the step's code has changed" in x for x in on_a_tpu.unchecked)


def test_nothing_is_compiled(stopped, tmp_path, caplog):
    _, config = stopped
    jax.clear_caches()
    with jax.log_compiles():
        assert check(load(config), HERE).action == "resume"
        assert check(load(config, [f"run_dir={tmp_path}/new"]), HERE).action == "start"
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
