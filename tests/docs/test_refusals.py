import ast
import re
import shutil
import signal

import numpy as np
import pytest

from tests.docs.markdown import ROOT
from tests.docs.reader import Reader
from tests.support.processes import Processes
from tests.support.runs import history, on_disk, steps

PAGE = "docs/guides/refusals.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

TRAIN = "jaxresume train config.yaml"


def write_points(folder, seed):
    x = np.random.default_rng(seed).normal(size=(512, 2)).astype("float32")
    np.savez(folder / "train.npz", x=x, y=(x[:, 0] > 0).astype("int32"))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The folder that the guide starts from."""
    with Processes() as processes:
        reader = Reader(PAGE, tmp_path_factory.mktemp("stopped"), processes)
        write_points(reader.folder, seed=0)
        reader.save("run_dir: runs/a", "config.yaml")
        reader.start(TRAIN, faults=[["step", 200, "SIGTERM"]]).ends(75)
    assert steps(reader.folder / "runs/a") == [100, 200]
    return reader.folder


@pytest.fixture
def run(stopped, reader):
    for name in ("config.yaml", "train.npz"):
        shutil.copy(stopped / name, reader.folder)
    return shutil.copytree(stopped / "runs/a", reader.folder / "runs/a")


def edit_the_task(reader, old, new):
    file = reader.folder / "examples/own_task.py"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_checks_and_refusals_leave_the_run_as_it_was(reader, run):
    before = on_disk(run)
    reader.run("$ jaxresume status")
    reader.run("--check")
    reader.run("train.stpes", exits=2)
    reader.run("0.01 -> 0.003", exits=2)
    reader.run("seed: 0 -> 1", exits=2)
    assert "devices here" in reader.start(f"{TRAIN} mesh.data=2").ends(2).err
    assert "does not divide among" in reader.start(TRAIN, devices=3).ends(2).err
    write_points(reader.folder, seed=1)
    assert "is not the run that was saved" in reader.start(TRAIN).ends(2).err
    assert on_disk(run) == before


def test_an_allowed_change_is_not_asked_about_again(reader, run):
    reader.run("=0.003 --allow-change")
    assert history(run)[-1]["metrics"]["learning_rate"] == pytest.approx(0.003)
    reader.start(f"{TRAIN} optimizer.learning_rate=0.003 train.steps=401").ends(0)


def test_a_new_run_starts_from_the_old_weights(reader, run):
    reader.run("init_from=runs/a")
    first = history(reader.folder / "runs/b")[0]
    assert first["step"] == 1
    assert first["loss"] < history(run)[0]["loss"] / 2


def test_an_edited_transform(reader, run):
    edit_the_task(reader, "0.02", "0.025")
    reader.shows("The batch of step 201", reader.start(TRAIN).ends(2).err)
    reader.run("config.yaml --allow-change data.transform")
    assert steps(run)[-1] == 400


def test_an_edited_model(reader, run):
    edit_the_task(reader, "nnx.relu", "nnx.sigmoid")
    reader.run("error: The step's code", exits=2)
    reader.run("strict=true --allow-change")
    assert steps(run)[-1] == 400


def test_a_run_in_use_is_stopped_and_taken_over(reader, run):
    live = reader.start(f"{TRAIN} train.steps=100000", faults=[["step", None, 0.2]])
    live.until(lambda: (run / "attempts/2/attempt.json").exists())
    reader.shows("is in use by", reader.start(TRAIN).ends(2).err)
    reader.run("jaxresume stop")
    live.ends(3)
    assert [row["step"] for row in history(run)] == list(range(1, 401))


def test_damaged_checkpoints(reader, run):
    shutil.copytree(run, reader.folder / "backup/a")
    for step in (100, 200):
        (run / f"checkpoints/{step}/manifest.json").write_text("{")
    reader.shows("has had checkpoints", reader.start(TRAIN).ends(2).err)
    reader.run("damaged-200")
    assert steps(run)[-1] == 400

    (run / "checkpoints/400/manifest.json").write_text("{")
    assert "steps 301-400 run again: identical" in reader.start(TRAIN).ends(0).err
    assert (run / "damaged/400").is_dir()


def test_a_diverged_run_is_forked(reader, run):
    too_fast = f"{TRAIN} optimizer.learning_rate=1e30 --allow-change optimizer"
    reader.shows("The run has diverged", reader.start(too_fast).ends(2).err)
    reader.run("jaxresume fork")
    rows = history(reader.folder / "runs/b")
    assert (len(rows), any(row["skipped"] for row in rows)) == (400, False)


def test_a_failed_save_and_a_kill_lose_only_the_steps_since_the_checkpoint(reader, run):
    # Through a pipe, because the limit on a file's size would also cut the captured log.
    full_disk = """python -m tests.support.faults '[["save", 300, "FSIZE"]]' train config.yaml"""
    log = reader.start(f"{full_disk} 2>&1 | cat", env={"PYTHONPATH": str(ROOT)}).ends(1).out
    errors = [line for line in log.splitlines() if line.startswith("error: ")]
    assert re.match("error: Could not (save|write)", errors[-1]), log
    reader.start(TRAIN, faults=[["step", 250, "SIGKILL"]]).ends(-signal.SIGKILL)
    assert steps(run) == [100, 200]
    assert "run again: identical" in reader.start(TRAIN).ends(0).err
    assert steps(run)[-1] == 400


def test_each_fragment_in_the_tables_is_part_of_a_message():
    tables = re.findall(r"\| The message (?:contains|is about) .*\n((?:\|.*\n)+)", _page())
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    fragments = {x for cell in cells for x in re.findall("`([^`]+)`", cell)}
    texts = "\n".join(
        node.value
        for file in (ROOT / "jaxresume").rglob("*.py")
        for node in _strings_but_no_docstrings(ast.parse(file.read_text()))
    )
    assert len(fragments) > 30
    assert {x for x in fragments if x not in texts} == set()


def _page():
    return (ROOT / PAGE).read_text()


def _strings_but_no_docstrings(tree):
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [x for x in constants if isinstance(x.value, str) and x not in docstrings]
