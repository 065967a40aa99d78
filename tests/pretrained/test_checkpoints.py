"""`init_from` a checkpoint: stock Orbax's, and our own with and without LoRA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxresume as jr
from jaxresume.tools.export import export
from jaxresume.training import lora
from tests.support.configs import mlp_config
from tests.support.runs import bits, saved_state

WEIGHTS = {
    "dense": {
        "kernel": np.arange(32, dtype="float32").reshape(8, 4),
        "value": np.ones(4, "float32"),
    }
}
STATISTICS = {"norm": {"mean": np.full(4, 3, "float32")}}
STILL = {"name": "sgd", "learning_rate": 0}


def save(folder, tree, version=0):
    if version:
        ocp.v1.save(folder / "saved", tree)
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "saved", tree)
    return folder / "saved"


def opened(folder, state, init_from, **options):
    stream = jr.Stream({"x": np.arange(4)}, batch_size=4)
    with jr.Run(folder / "run", state, stream, init_from=init_from, **options) as run:
        return run.state


def blank(tree):
    rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, "float32"), rows), tree)


def train_state(params):
    return TrainState.create(apply_fn=None, params=params, tx=optax.trace(0.9))


def as_nnx(tree):
    return nnx.State(jax.tree.map(nnx.Param, tree))


@pytest.mark.parametrize(
    ("wrap", "version"),
    [
        (lambda x: x, 0),
        (lambda x: jax.tree.map(lambda w: w.astype("bfloat16"), {"params": x}), 1),
        (train_state, 0),
        (lambda x: train_state({"params": x}), 1),
        (as_nnx, 0),
        (lambda x: {"model": as_nnx(x), "optimizer": {"mu": as_nnx(blank(x))}}, 1),
    ],
)
def test_the_weights_are_found_in_a_stock_checkpoint(tmp_path, wrap, version):
    state = {"params": blank(WEIGHTS), "count": 7}
    started = opened(tmp_path, state, save(tmp_path, wrap(WEIGHTS), version), init_only=["params"])
    assert bits(started) == bits({"params": WEIGHTS, "count": 7})
    assert (
        started["params"]["dense"]["kernel"].sharding == state["params"]["dense"]["kernel"].sharding
    )


def test_a_whole_state_comes_from_the_newest_step_of_a_manager(tmp_path):
    def state(step):
        weights = jax.tree.map(lambda x: jnp.asarray(x * step), WEIGHTS)
        return {"train": train_state(weights).replace(step=step), "key": jax.random.key(step)}

    with ocp.CheckpointManager(tmp_path / "steps") as manager:
        for step in (2, 10):
            manager.save(step, args=ocp.args.StandardSave(state(step)))
    assert bits(opened(tmp_path, state(0), tmp_path / "steps")) == bits(state(10))


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (as_nnx(WEIGHTS | STATISTICS | {"rngs": {"key": np.ones(2), "count": np.ones(1)}}), 3),
        ({"params": WEIGHTS, "batch_stats": STATISTICS}, 3),
        (WEIGHTS, 0),
    ],
)
def test_statistics_come_along_where_there_are_any(tmp_path, caplog, tree, expected):
    state = blank({"params": WEIGHTS, "model_state": STATISTICS})
    started = opened(tmp_path, state, save(tmp_path, tree))
    assert bits(started["params"]) == bits(WEIGHTS)
    assert started["model_state"]["norm"]["mean"][0] == expected
    assert ("keep their values" in caplog.text) == (not expected)


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"params": WEIGHTS | {"head": np.ones(1)}}, "params/head is missing from the state"),
        ({"dense": {"kernel": np.ones((8, 4))}}, "params/dense is not in the checkpoint"),
        (jax.tree.map(np.transpose, WEIGHTS), r"dense/kernel is float32\[4, 8\], and the state"),
        (jax.tree.map(np.int8, WEIGHTS), "dense/kernel is int8"),
        ({"params": WEIGHTS, "model": WEIGHTS}, "twice, as in params/dense and model/dense"),
        ({"mu": WEIGHTS}, "deeper in it.*--only"),
    ],
)
def test_a_stock_checkpoint_that_does_not_fit_is_refused(tmp_path, tree, words):
    with pytest.raises(jr.Refused, match=words):
        opened(tmp_path, {"params": blank(WEIGHTS)}, save(tmp_path, tree))
    assert not (tmp_path / "run").exists()


def test_a_damaged_stock_checkpoint_is_refused(tmp_path):
    weights = {"w": np.random.default_rng(0).random(4000)}
    largest = max(save(tmp_path, weights).rglob("d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(jr.Refused, match="is damaged: w does not read"):
        opened(tmp_path, blank(weights), tmp_path / "saved")


def train(folder, name, init_from=None, optimizer=STILL, **keys):
    config = mlp_config(folder) | {"run_dir": folder / name, "init_from": init_from}
    config |= {"task": {"name": "mlp", "hidden": [8]}, "train": {"steps": 2, **keys}}
    config["data"].pop("eval")
    return jr.train(config | {"optimizer": optimizer}).state["params"]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    train(folder, "run", optimizer={"name": "sgd", "learning_rate": 1}, lora={"rank": 2})
    return folder / "run", saved_state(folder / "run")["params"]


@pytest.mark.full
def test_the_same_adapters_go_on(adapted, tmp_path):
    assert bits(train(tmp_path, "run", adapted[0], lora={"rank": 2})) == bits(adapted[1])


@pytest.mark.full
@pytest.mark.parametrize("settings", [None, {"rank": 2, "alpha": 4}])
def test_other_adapters_are_merged_with_their_own_scale(adapted, tmp_path, settings):
    base, new = lora.split(train(tmp_path, "run", adapted[0], lora=settings))
    for number, saved in adapted[1]["layers"].items():
        change = 16 / 2 * saved["lora_a"] @ saved["lora_b"]
        assert np.abs(change).max() > 0.01
        kernel = base["layers"][int(number)]["kernel"]
        np.testing.assert_allclose(kernel, saved["kernel"] + change, atol=1e-5)
    assert bool(new) == bool(settings)
    assert not any(layer["lora_b"].any() for layer in new.get("layers", {}).values())


@pytest.mark.full
def test_a_stock_checkpoint_starts_a_lora_run_and_its_adapters_are_never_dropped(adapted, tmp_path):
    base = lora.split(adapted[1])[0]
    started = train(tmp_path, "run", save(tmp_path, train_state(base)), lora={"rank": 2})
    assert bits(lora.split(started)[0]) == bits(base)
    export(adapted[0], tmp_path / "exported", only="params")
    with pytest.raises(jr.Refused, match="lora_a is missing from the state"):
        train(tmp_path, "plain", tmp_path / "exported")


@pytest.mark.full
def test_an_optimizer_that_copies_the_weights_gets_the_loaded_ones(adapted, tmp_path):
    base = jax.tree.map(lambda x: x + 1, lora.split(adapted[1])[0])
    optimizer = {"name": "schedule_free_adamw", "learning_rate": 1e-6}
    after = train(tmp_path, "run", save(tmp_path, base), optimizer)
    for ours, theirs in zip(jax.tree.leaves(after), jax.tree.leaves(base), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
