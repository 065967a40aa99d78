"""Optimizers that mean other weights than they train on, and keys that a task's own overrides."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.tools.export import export
from jaxresume.training.weights import weights_to_use
from tests.support.configs import mlp_config, train_until
from tests.support.runs import bits, history


def schedule_free_state(state):
    (found,) = (
        node
        for node in jax.tree.leaves(state, is_leaf=lambda x: hasattr(x, "z"))
        if hasattr(node, "z")
    )
    return found


@pytest.mark.parametrize("name", ["schedule_free_adamw", "schedule_free_sgd"])
def test_a_schedule_free_run_is_judged_and_exported_by_its_averaged_weights(tmp_path, name):
    config = {**mlp_config(tmp_path), "optimizer": {"name": name, "learning_rate": 0.05}}
    result = jr.train(config)
    state = result.state
    meant = optax.contrib.schedule_free_eval_params(
        schedule_free_state(state["optimizer"]), state["params"]
    )
    assert bits(nnx.to_pure_dict(nnx.state(result.model, nnx.Param))) == bits(meant)
    assert bits(meant) != bits(state["params"])
    export(tmp_path / "run", tmp_path / "weights.npz", only="params")
    assert bits(dict(np.load(tmp_path / "weights.npz"))) == bits(meant)
    export(tmp_path / "run", tmp_path / "all.npz")
    assert bits(dict(np.load(tmp_path / "all.npz"))) == bits(state)
    data = np.load(tmp_path / "eval.npz")
    losses = optax.softmax_cross_entropy_with_integer_labels(result.model(data["x"]), data["y"])
    assert history(tmp_path / "run")[-1]["eval"]["loss"] == pytest.approx(
        float(losses.mean()), 1e-5
    )


def test_schedule_free_is_found_in_a_chain_and_on_a_part_of_the_weights():
    parts = {"a": optax.chain(optax.clip(9), optax.contrib.schedule_free_sgd(0.5, b1=0.5))}
    optimizer = optax.multi_transform({**parts, "b": optax.sgd(0.5)}, {"a": "a", "b": "b"})
    params = {"a": np.float32([1]), "b": np.float32([1])}
    state = optimizer.init(params)
    for _ in range(2):
        changes, state = optimizer.update({"a": np.ones(1), "b": np.ones(1)}, state, params)
        params = optax.apply_updates(params, changes)
    weights, _ = weights_to_use({"params": params, "optimizer": state, "model_state": {}})
    # Plain descent goes through 0.5 to 0, whose average is 0.25.
    assert (params["a"].item(), weights["a"].item(), weights["b"].item()) == (0.125, 0.25, 0)


def test_a_key_with_no_effect_may_change(tmp_path, caplog):
    (tmp_path / "own.py").write_text(
        "import jaxresume as jr, optax\nfrom flax import nnx\n"
        "def loss(model, batch, rngs): return jr.Loss(model(batch['x'])[:, 0] ** 2)\n"
        "def make():\n"
        "    return jr.Task(lambda r: nnx.Linear(6, 1, rngs=r), loss, optimizer=optax.sgd(0.1))\n"
    )
    config = {**mlp_config(tmp_path), "task": {"name": f"{tmp_path}/own.py:make"}}
    train_until(1, config, "optimizer.weight_decay=0.1")
    assert "optimizer.weight_decay" in caplog.text
    with pytest.raises(jr.Refused, match=r"--allow-change optimizer\.clip_norm \("):
        jr.train(config, ["optimizer.clip_norm=1"])
    changed = ["optimizer.name=lion", "optimizer.learning_rate=1", "train.epochs=2"]
    assert jr.train(config, changed).step == 14
