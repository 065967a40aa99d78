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
from jaxresume.data import sources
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


def with_labels(folder, change, parts=("train", "eval")):
    folder.mkdir(exist_ok=True)
    config = mlp_config(folder)
    for part in parts:
        arrays = dict(np.load(config["data"][part]))
        np.savez(config["data"][part], x=arrays["x"], y=change(arrays["y"]))
    return config


def test_one_hot_and_float_labels_train_as_integers_do(tmp_path):
    def outcome(config):
        result = jr.train(config, ["train.epochs=1"])
        return jax.device_get(result.state["params"]), history(config["run_dir"])[-1]["eval"]

    expected = outcome(with_labels(tmp_path / "integers", lambda y: y))
    config = with_labels(tmp_path / "others", lambda y: np.eye(3)[y], ["train"])
    floats = with_labels(tmp_path / "floats", lambda y: y[:, None].astype("float64"))
    config["data"]["eval"] = floats["data"]["eval"]
    np.testing.assert_equal(outcome(config), expected)


@pytest.mark.parametrize("checked_at_the_start", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y + 0.5, r"whole floats, not \d\.5"),
        (lambda y: y * np.nan, "whole floats, not nan"),
        (lambda y: y - 1.0, r"holds -1, outside 0\.\.2"),
        (lambda y: np.eye(3)[y] * 0.9 + 0.1 / 3, "one-hot row"),
        (lambda y: 1 - np.eye(3)[y], "one-hot row"),
        (lambda y: np.eye(4, dtype=bool)[y + 1], r"holds 3, outside 0\.\.2"),
        (lambda y: y.astype(str), "Number the classes"),
    ],
)
def test_labels_that_are_no_classes_are_refused(
    tmp_path, monkeypatch, change, message, checked_at_the_start
):
    if not checked_at_the_start:
        monkeypatch.setattr(sources, "WHOLE_UP_TO", 0)
    config = with_labels(tmp_path, change, ["eval"])
    with pytest.raises(jr.Refused, match=message):
        prepare(config, ()).task.eval.read(np.arange(37))
