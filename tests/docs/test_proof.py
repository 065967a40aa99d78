import json

import pytest

from tests.support.configs import mlp_config, write_config
from tests.support.runs import assert_same_run, history, on_disk

PAGE = "docs/reference/proof.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

MY_LOOP = """
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxresume as jr

step = jax.jit(lambda w, batch: (jnp.sin(w + batch["x"][0]), w))
stream = jr.Stream({"x": np.arange(8000, dtype="float32")}, batch_size=4, epochs=1)
with jr.Run(sys.argv[1], {"w": jnp.float32(0)}, stream, every_steps=1000) as run:
    for batch in run:
        w, loss = step(run.state["w"], batch)
        run.state = {"w": w}
        run.log(loss=loss)
"""


def configure(reader):
    saves = {"every_steps": 5, "keep_last": None}
    config = mlp_config(reader.folder) | {"run_dir": "runs/a", "checkpoint": saves}
    write_config(reader.folder, config)


def test_a_drill_passes_and_makes_no_run(reader):
    configure(reader)
    reader.run("jaxresume drill config.yaml")
    assert not (reader.folder / "runs").exists()


def test_a_run_is_audited_compared_and_forked_and_stays_as_it_was(reader):
    configure(reader)
    runs = reader.folder / "runs"
    reader.start("jaxresume train config.yaml").ends(0)
    reader.start("jaxresume train config.yaml run_dir=runs/b optimizer.learning_rate=0.02").ends(0)
    before = on_disk(runs / "a")

    assert "Steps compared: 16. Evaluations compared: 3." in reader.run("--from 5 --to 21")
    assert "first differ at step 2, in loss" in reader.run("compare runs/a runs/b", exits=1)
    numbers = reader.run("records runs/a --step 12").splitlines()[1:]
    printed = json.loads(reader.start("jaxresume records runs/a --step 12 --json").ends(0).out)
    assert ([*map(int, numbers)], printed["left_out"]) == (printed["records"], [])

    reader.run("run_dir=runs/again")
    assert_same_run(runs / "again", runs / "a")
    reader.run("run_dir=runs/skipping")
    old, new = ([row["batch"] for row in history(runs / name)] for name in ("a", "skipping"))
    assert new == old[:11] + old[13:]
    assert on_disk(runs / "a") == before


def test_a_loop_of_ones_own_is_audited_by_hand(reader):
    (reader.folder / "my_loop.py").write_text(MY_LOOP)
    reader.start("python my_loop.py runs/mine").ends(0)
    assert (
        "no row of the history is missing" in reader.start("jaxresume audit runs/mine").ends(2).err
    )
    assert "identical in batch and loss for 2000 steps" in reader.run("python my_loop.py")
