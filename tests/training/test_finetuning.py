"""Whole runs with adapters and frozen weights."""

import numpy as np
import optax
import pytest

import jaxresume as jr
from jaxresume.checkpoint.leaves import named, total_bytes
from jaxresume.tools.export import export
from jaxresume.training import lora
from jaxresume.training.weights import weights_to_use
from tests.support.configs import mlp_config, train_until
from tests.support.runs import bits, history


def lora_config(folder, **train):
    config = mlp_config(folder)
    config["task"]["hidden"] = [1024, 1024]
    config["train"] = {"epochs": 2, "lora": {"rank": 8}, **train}
    config["optimizer"]["learning_rate"] = 1e-3
    return config


def assert_the_model_is_the_one_that_was_evaluated(result, folder):
    data = np.load(folder / "eval.npz")
    losses = optax.softmax_cross_entropy_with_integer_labels(result.model(data["x"]), data["y"])
    assert history(folder / "run")[-1]["eval"]["loss"] == pytest.approx(float(losses.mean()), 1e-5)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    config = lora_config(folder, ema_decay=0.5)
    return folder, config, jr.train(config)


def test_a_lora_run_learns_and_resumes_on_the_baseline_s_bits(baseline, run_dir):
    folder, config, expected = baseline
    train_until(4, config, f"run_dir={run_dir}")
    result = jr.train(config, [f"run_dir={run_dir}"])
    assert history(run_dir) == history(folder / "run")
    assert bits(result.state) == bits(expected.state)
    assert bits(jr.restore(run_dir)["params"]) == bits(expected.state["params"])
    assert history(run_dir)[-1]["eval"]["loss"] < 0.6 * np.log(3)
    assert_the_model_is_the_one_that_was_evaluated(result, folder)


def test_a_checkpoint_is_about_the_size_of_the_adapters_and_their_state(baseline):
    folder, _, result = baseline
    base, adapters = map(total_bytes, lora.split(result.state["params"]))
    files = (folder / "run/checkpoints" / str(result.step)).rglob("*")
    size = sum(file.stat().st_size for file in files if file.is_file())
    needed = 4 * adapters  # with two moments and an average
    assert needed < size < 1.2 * needed < base / 5


@pytest.mark.parametrize(
    "change",
    ["train.lora=null", "train.lora.alpha=4", "train.lora.rank=3", "train.freeze=lora_a"],
)
def test_no_consent_allows_another_choice_at_a_resume(baseline, change):
    key = change.partition("=")[0]
    with pytest.raises(jr.Refused, match=rf"(?s){key}.*No consent.*init_from="):
        jr.train(baseline[1], [change, "train.epochs=3"], allow_change=["train"])


@pytest.mark.full
def test_a_schedule_free_optimizer_averages_only_what_it_trains(tmp_path):
    optimizer = {"name": "schedule_free_adamw", "learning_rate": 0.02}
    result = jr.train({**lora_config(tmp_path), "optimizer": optimizer})
    meant, stored = weights_to_use(result.state)[0], result.state["params"]
    differing = {name for name, x in bits(meant).items() if x != bits(stored)[name]}
    assert differing == {*named(lora.split(stored)[1])}
    export(tmp_path / "run", tmp_path / "weights.npz", only="params")
    assert bits(dict(np.load(tmp_path / "weights.npz"))) == bits(meant)
    assert_the_model_is_the_one_that_was_evaluated(result, tmp_path)
