import pytest

from jaxresume.run.directory.attempts import RunDirectory
from tests.support.configs import write_blobs
from tests.support.runs import history

PAGE = "docs/reference/config.md"
pytestmark = [pytest.mark.process, pytest.mark.full]


def test_the_config_trains_and_overrides_take_precedence(reader):
    write_blobs(reader.folder / "train.npz", 256)
    write_blobs(reader.folder / "test.npz", 32, seed=1)
    reader.save("run_dir: runs/digits", "config.yaml")
    reader.start("jaxresume train config.yaml --check").ends(0)
    reader.run("train.epochs=5")

    run = reader.folder / "runs/digits"
    assert [row["epoch"] for row in history(run)] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert not any("eval" in row for row in history(run))
    config = RunDirectory(run).latest().config
    assert (config["task"]["hidden"], config["checkpoint"]["every"]) == ([64, 64], 300)
