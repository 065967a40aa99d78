"""Linen, the EMA and the profiler window, through the trainer."""

import runpy

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.cli.main import app
from jaxresume.job import prepare
from tests.support.configs import mlp_config, train_until
from tests.support.runs import ROOT, assert_same_run, history, saved_state


def test_the_linen_example_learns_resumes_and_keeps_linens_names(tmp_path, run_dir):
    example = ROOT / "examples/linen_task.py"
    config = ROOT / "configs/own_task.yaml"
    overrides = [f"task.name={example}:make_task", "train.epochs=2"]
    result = jr.train(config, [*overrides, f"run_dir={tmp_path}/baseline"])
    train_until(70, config, *overrides, f"run_dir={run_dir}")
    jr.train(config, [*overrides, f"run_dir={run_dir}"])
    assert_same_run(run_dir, tmp_path / "baseline")
    assert history(run_dir)[-1]["eval"]["accuracy"] > 0.9
    state, x = jr.restore(run_dir), np.float32([[1, 2], [-1, 1]])
    assert state["model_state"]["batch_stats"]["BatchNorm_0"]["mean"].any()
    net = runpy.run_path(example)["Net"](64)
    expected = net.apply({"params": state["params"], **state["model_state"]}, x, train=False)
    assert np.array_equal(result.model(x), expected)
    result.model.train()
    assert not np.array_equal(result.model(x), result.model(x))


def test_the_ema_is_the_weighted_mean_is_evaluated_and_survives_a_resume(tmp_path, run_dir):
    config = {**mlp_config(tmp_path), "checkpoint": {"every_steps": 1, "keep_last": None}}
    config["train"] = {"steps": 8, "ema_decay": 0.8}
    result = jr.train(config, [f"run_dir={tmp_path}/baseline"])
    train_until(2, config)
    jr.train(config)
    assert_same_run(run_dir, tmp_path / "baseline")
    kernels = [jax.tree.leaves(saved_state(run_dir, step)["params"])[1] for step in range(1, 9)]
    mean = np.average(kernels, axis=0, weights=0.8 ** np.arange(8)[::-1])
    assert jax.tree.leaves(saved_state(run_dir)["ema"])[1] == pytest.approx(mean, abs=1e-6)
    data = np.load(config["data"]["eval"])
    logits = jax.nn.log_softmax(result.model(data["x"]))
    loss = float(-logits[np.arange(37), data["y"]].mean())
    assert history(run_dir)[-1]["eval"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert np.array_equal(
        result.model.layers[0].kernel[...], result.state["ema"]["layers"][0]["kernel"]
    )


def test_a_window_of_steps_is_profiled_and_speed_is_told(tmp_path, run_dir, caplog):
    told = []
    jr.train(mlp_config(tmp_path), ["log={profile_at: 3, profile_steps: 2}"], on_step=told.append)
    assert "the profile of steps 3-4" in caplog.text
    assert len(list(run_dir.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
    assert told[-1].examples_per_second > 0


def test_what_a_linen_module_sows_is_no_state():
    class Sower(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "size", x.sum())
            return nn.Dense(1)(x)

    model = jr.linen(Sower(), np.ones((1, 2)))(nnx.Rngs(0))
    assert model(np.ones((3, 2))).shape == (3, 1)
    assert "losses" not in nnx.state(model)


def test_pixels_on_two_scales_are_refused(tmp_path):
    np.savez(tmp_path / "bytes.npz", x=np.ones((4, 6), "uint8"), y=np.arange(4) % 3)
    with pytest.raises(jr.Refused, match="Only uint8 is scaled"):
        jr.train(mlp_config(tmp_path), [f"data.eval={tmp_path}/bytes.npz"])


def test_a_split_store_is_evaluated_on_its_held_out_part(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {number}\n" for number in range(500)))
    store = str(tmp_path / "store")
    done = CliRunner().invoke(
        app, ["prepare", f"{tmp_path}/a.txt", f"--out={store}", "--eval-fraction=0.2"]
    )
    assert done.exit_code == 0
    data = {"train": store, "eval": store, "batch_size": 4, "sequence_length": 8}
    task = prepare({**mlp_config(tmp_path), "task": {"name": "gpt"}, "data": data}, ()).task
    assert len(task.eval) < len(task.train) / 2
