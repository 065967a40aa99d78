import shutil

import pytest

from jaxresume.config import rate_changes
from jaxresume.config.load import load
from jaxresume.config.settings import by_key
from jaxresume.run.resume.drift import Timing
from tests.pretrained.models import TEXT
from tests.support.configs import write_blobs
from tests.support.runs import assert_same_run, history, on_disk

PAGE = "docs/reference/optimizers.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

MLP = {"task": {"name": "mlp", "hidden": [4]}, "data": {"train": "train.npz", "batch_size": 4}}


def rates(run):
    return [row["metrics"]["learning_rate"] for row in history(run)]


def test_a_run_is_extended_forked_and_cooled_down(reader):
    """With a hundredth of the page's steps."""
    runs = reader.folder / "runs"
    write_blobs(reader.folder / "train.npz", 1000)
    reader.configure("schedule: wsd", MLP, replace={"10000": 100, "2000": 20, "500": 5})
    reader.start("jaxresume train config.yaml", faults=[["step", 30, "SIGTERM"]]).ends(75)
    shutil.copytree(runs / "a", runs / "early")
    reader.start("jaxresume train config.yaml").ends(0)
    assert rates(runs / "a")[4:82] == pytest.approx([0.003] * 77 + [0.003 * 0.95])
    finished = on_disk(runs / "a")

    reader.run("config.yaml train.steps=20000", {"20000": "200 run_dir=runs/early"})
    reader.run("runs/longer", {"20000": 200, "8000": 80})
    assert len(rates(runs / "longer")) == 200
    assert_same_run(runs / "early", runs / "longer")

    reader.run("runs/cooled", {"6000": 60, "1000": 10, "7000": 70})
    assert rates(runs / "cooled")[60:] == pytest.approx([0.0003 * n for n in range(10, 0, -1)])

    reader.run("runs/linear", {"6000": 60, "7000": 70}, exits=2)
    assert on_disk(runs / "a") == finished


def test_the_jump_has_the_figures_of_the_page(reader):
    config = reader.configure("schedule: wsd", MLP)
    overrides = reader.commands("runs/linear")[1].split()[3:]
    before, now = by_key(load(config)), by_key(load(config, overrides))
    said = rate_changes.compare(before, now, Timing(6000, 6000, 10_000, 7000)).warnings
    assert said
    assert " ".join(said) in " ".join(reader.text("runs/linear").split())


def test_each_group_gets_its_weights_and_inherits_as_the_table_says(reader):
    llama = {
        "run_dir": "run",
        "task": {"name": "llama", "layers": 1, "width": 16, "heads": 2},
        "data": {"train": str(TEXT), "batch_size": 2, "sequence_length": 8},
        "train": {"steps": 1},
    }
    reader.configure("groups:", llama)
    log = reader.start("jaxresume train config.yaml").ends(0).err
    for line in [
        "optimizer.groups.0 gets adamw with learning_rate=0.001, weight_decay=0: layers/",
        "optimizer.groups.1 gets adamw with learning_rate=0.01, weight_decay=0.1: embed_tokens/",
        "optimizer.groups.2 gets sgd with learning_rate=0.1, momentum=0.9: lm_head/",
        "the weights in no group get adamw with learning_rate=0.001, weight_decay=0.1: ",
    ]:
        assert line in log
