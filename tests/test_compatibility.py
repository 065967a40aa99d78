"""Runs that released versions wrote still open, and go on to the same place.

To add a format: `python -m tests.test_compatibility tests/fixtures/format-N`. Never rewrite one.
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import jaxresume as jr
from tests.support.configs import mlp_config, train_until
from tests.support.runs import history, steps

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_stored_run_resumes(fixture, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    assert history("run")[:7] == expected[:7]
    jr.train("config.json")
    assert "resuming from step 7" in caplog.text
    assert "run again: " in caplog.text
    assert not Path("run/damaged").exists()
    for row, wanted in zip(history("run"), expected, strict=True):
        assert (row["batch"], row["examples"]) == (wanted["batch"], wanted["examples"])
        assert row["loss"] == pytest.approx(wanted["loss"], rel=1e-4)


def write_fixture(target):
    """A run whose second attempt died some steps after checkpoint 7."""
    target.mkdir(parents=True)
    os.chdir(target)
    config = mlp_config(Path())
    config["task"]["hidden"] = [4]
    Path("config.json").write_text(json.dumps(config, indent=1))
    jr.train(config, ["run_dir=baseline"])
    Path("expected.json").write_text(json.dumps(history("baseline")))
    shutil.rmtree("baseline")
    train_until(1, config)
    with contextlib.suppress(ZeroDivisionError):
        jr.train(config, on_step=lambda progress: 1 / (progress.step - 10))
    assert steps("run")[-1] == 7


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
