"""Runs that released versions wrote still open, and go on to the same place.

To add a format: `python -m tests.test_compatibility tests/fixtures/format-N [TRAIN [OTHER]]`, where
TRAIN is JSON for keys of the config's `train` section, and OTHER for whole sections. Never rewrite
one.
"""

import contextlib
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint import manifest
from jaxresume.storage import files
from jaxresume.tools.export import export
from jaxresume.tools.fork import fork
from jaxresume.tools.verify import verify
from tests.support import sharded_loop
from tests.support.configs import mlp_config, train_until
from tests.support.runs import assert_same_run, bits, history, on_disk, steps

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))
UNMERGED = Path(__file__).parent / "fixtures/unmerged"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_stored_run_resumes(fixture, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    assert history("run")[:7] == expected[:7]
    jr.train("config.json")
    written = json.loads(Path("run/checkpoints/21/manifest.json").read_text())
    assert fixture.name == f"format-{written['format']}"
    assert "resuming from step 7" in caplog.text
    assert "run again: " in caplog.text
    assert not Path("run/damaged").exists()
    assert "saved the frozen leaves" not in caplog.text
    for row, wanted in zip(history("run"), expected, strict=True):
        assert (row["batch"], row["examples"]) == (wanted["batch"], wanted["examples"])
        assert row["loss"] == pytest.approx(wanted["loss"], rel=1e-4)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    run = tmp_path_factory.mktemp("sharded") / "run"
    sharded_loop.loop(run)
    return run


@pytest.mark.parametrize(("name", "step"), [("one-host", 2), ("two-hosts", 3)])
def test_a_run_whose_stores_were_never_merged_goes_on(name, step, sharded, tmp_path):
    """Version 0.1.0 wrote these under `lr[0.1]`, with tests/support/sharded_loop.py."""
    run = shutil.copytree(UNMERGED / name, tmp_path / "lr[0.1]")
    before = on_disk(run)
    assert verify(run).ok
    export(run, tmp_path / "exported")
    assert bits(jr.restore(tmp_path / "exported")) == bits(jr.restore(run))
    fork(run, tmp_path / "fork", step)
    assert on_disk(run) == before
    for folder in (run, tmp_path / "fork"):
        sharded_loop.loop(folder)
        assert not (folder / "damaged").exists()
        assert json.loads((folder / "attempts/2/attempt.json").read_text())["step"] == step
        assert_same_run(folder, sharded)


@pytest.mark.parametrize("lost", ["ocdbt.process_1", "ocdbt.process_1/d"])
def test_a_lost_store_of_one_process_is_damage_even_with_no_manifest(lost, tmp_path):
    state = shutil.copytree(UNMERGED / "two-hosts/checkpoints/3/state", tmp_path / "state")
    assert verify(state).ok
    shutil.rmtree(state / lost)
    assert not verify(state).ok


def test_a_stored_cursor_of_a_forked_mixture_goes_on_with_the_same_records():
    sources = {"a": {"id": np.arange(7)}, "b": {"id": 100 + np.arange(5000)}}
    batches = iter(jr.Stream(jr.Mixture(sources, {"a": 1, "b": 3}), batch_size=4, seed=1))
    blend = {"since": 8, "quotas": {"a": 1, "b": 3}, "drawn": {"a": 4, "b": 4}}
    place = {"epoch": 0, "offset": 12, "examples": 12, "gaps": [[[0, 16], [0, 24]]]}
    batches.set_state({"format": 1, **place, "blend": blend})
    assert [next(batches)["id"].tolist() for _ in range(2)] == [
        [3593, 2757, 1, 3981],
        [3454, 5, 2428, 4673],
    ]
    assert batches.get_state() == {
        "format": 1,
        "epoch": 0,
        "offset": 28,
        "examples": 20,
        "blend": blend,
    }


def write_fixture(target, train=(), other=()):
    """A run whose second attempt died some steps after checkpoint 7."""
    target.mkdir(parents=True)
    os.chdir(target)
    config = mlp_config(Path())
    config["task"]["hidden"] = [4]
    config["train"] |= train
    config |= other
    Path("config.json").write_text(json.dumps(config, indent=1))
    jr.train(config, ["run_dir=baseline"])
    Path("expected.json").write_text(json.dumps(history("baseline")))
    shutil.rmtree("baseline")
    train_until(1, config)
    with contextlib.suppress(ZeroDivisionError):
        jr.train(config, on_step=lambda progress: 1 / (progress.step - 10))
    assert steps("run")[-1] == 7
    Path("run/lock").unlink()
    for step in map(
        files.resolve, [*Path("run").glob("checkpoints/*"), *Path("run").glob("frozen/*")]
    ):
        saved = manifest.read(step)
        (step / "commit_success.txt").write_text("committed")  # Orbax names the absolute path.
        manifest.write(
            step,
            replace(
                saved,
                files={
                    name: x for name, x in manifest.list_files(step).items() if name in saved.files
                },
            ),
        )


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
