"""The ways of weights into and out of a model of the user's own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxresume as jr
from jaxresume.checkpoint.leaves import named
from jaxresume.config.schema import LoraConfig
from jaxresume.tasks import loaded
from jaxresume.tasks.find import find_family
from jaxresume.training.model import ModelDef

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
ZEROS = np.zeros(4, "float32")


class Net(nnx.Module):
    def __init__(self, rngs, **options):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("embed", "mlp"), **options)
        self.up = nnx.Linear(4, 4, kernel_init=init, rngs=rngs)
        self.again = nnx.Linear(4, 4, rngs=rngs)
        self.again.kernel = self.up.kernel
        self.wrapped = self.up

    def __call__(self, x):
        return self.again(jnp.tanh(self.up(x)))


class Boxed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "mlp"))
        return nn.Dense(4, kernel_init=init)(nn.BatchNorm(not train)(x))


def make_task(linen: bool = False):
    def loss(model, batch, rngs):
        return jr.Loss((model(batch["x"]) - 1) ** 2)

    return jr.Task(jr.linen(Boxed(), X) if linen else Net, loss, train={"x": X})


def halves(name, params, data):
    return jax.tree.map(lambda x: np.full(x.shape, 0.5, "float16"), params)


in_float16 = jr.Family(make_task, load_weights=halves)
with_shape = jr.Family(make_task, shape_keys=["linen"])
mistyped = jr.Family(make_task, shape_keys=["linnen"])


def train(run_dir, *overrides, task="make_task"):
    config = {"run_dir": run_dir, "task": {"name": f"{__name__}:{task}"}, "data": {"batch_size": 8}}
    return jr.train(config, ["train.steps=2", "optimizer.learning_rate=0.1", *overrides])


@pytest.fixture
def pretrained(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    return f"init_from={tmp_path}/model"


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None"),
        ({"a": ZEROS}, "lacks b"),
        ({"a": ZEROS, "b": ZEROS, "c": ZEROS}, "has no c"),
        ({"a": ZEROS, "b": ZEROS[:1]}, r"b has the shape \[1\] in place of \[4\]"),
        ({"a": ZEROS, "b": ZEROS.astype("int8")}, "b has the type int8"),
        ({"a": ZEROS, "b": "text"}, "b is a str"),
    ],
)
def test_loaded_weights_that_do_not_fit_are_refused(result, message):
    with pytest.raises(jr.Refused, match=message):
        loaded.checked(result, {"a": ZEROS, "b": ZEROS})


def test_loaded_weights_get_the_model_s_types_and_shardings_and_memory_of_their_own():
    mesh = Mesh(jax.devices()[:2], "x")
    cut, values = NamedSharding(mesh, PartitionSpec("x")), np.arange(4, dtype="float32")
    tied = jax.device_put(values, cut)
    whole = jax.device_put(values.astype(jnp.bfloat16), NamedSharding(mesh, PartitionSpec()))
    given = {"a": tied, "b": tied, "c": whole, "d": jnp.asarray(values), "e": np.arange(4.0)}
    like = dict.fromkeys(given, jax.ShapeDtypeStruct((4,), "float32", sharding=cut))
    for weight in loaded.placed(loaded.checked(given, like), like).values():
        assert (weight.dtype, weight.sharding, weight.tolist()) == ("float32", cut, [0, 1, 2, 3])
        weight.delete()


def test_a_run_trains_loaded_float16_weights_in_float32(run_dir, pretrained):
    result = train(run_dir, pretrained, "optimizer.learning_rate=1e-5", task="in_float16")
    for weight in named(result.state["params"]).values():
        assert weight.dtype == "float32"
        assert 0 < abs(weight - 0.5).max() < 1e-4


@pytest.mark.parametrize("task", ["make_task", "with_shape"])
def test_a_pretrained_model_needs_load_weights(run_dir, pretrained, task):
    with pytest.raises(jr.Refused, match="Family with load_weights"):
        train(run_dir, pretrained, task=task)


def test_an_nnx_model_is_restored_with_its_adapters_or_not_at_all(run_dir, caplog):
    result = train(run_dir, "train.lora={targets: up}", "train.ema_decay=0.5")
    assert "Factors" in repr(result.model)
    with nnx.use_eager_sharding(False):
        model = nnx.eval_shape(lambda: Net(nnx.Rngs(0)))
    like = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    with pytest.raises(jr.Refused, match=r"again/kernel without its adapter.*merge_lora=True"):
        jr.restore(run_dir, only="params", like=like)
    base = jr.restore(run_dir, only="params", like=like, merge_lora=False)
    nnx.update(model, jr.restore(run_dir, only="ema", like=like, merge_lora=True))
    np.testing.assert_allclose(model(X), result.model(X), atol=1e-5)
    assert abs(model.up.kernel[...] - base["again"]["kernel"]).max() > 0.01
    merged = jr.restore(run_dir, only="params", dtype="bfloat16", merge_lora=True)
    assert {name: x.dtype for name, x in named(merged).items()} == dict.fromkeys(
        named(like), jnp.bfloat16
    )
    assert "not added" not in caplog.text
    assert "lora_a" in jr.restore(run_dir, only="params")["again"]
    assert "not added" in caplog.text


def test_a_linen_module_with_boxed_weights_is_restored_with_its_adapters(run_dir):
    result, module = train(run_dir, "train.lora={}", "task.linen=true"), Boxed()
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), X, train=False))
    like = {"params": shapes.pop("params"), "model_state": shapes}
    state = nn.meta.unbox(jr.restore(run_dir, like=like, merge_lora=True))
    outputs = module.apply({"params": state["params"], **state["model_state"]}, X, train=False)
    np.testing.assert_allclose(outputs, result.model(X), atol=1e-5)


def test_named_axes_need_no_mesh_without_eager_sharding():
    assert Net(nnx.Rngs(0), eager_sharding=False)(X).shape == X.shape


@pytest.mark.parametrize("layer", ["up", "wrapped"])
def test_a_pattern_matches_a_shared_weight_by_any_of_its_names(layer):
    assert ModelDef(Net, freeze=[layer]).tuning.frozen == {"again/kernel", "up/bias"}
    tuning = ModelDef(Net, "float32", LoraConfig(targets=[layer]), [f"{layer}/lora_a"]).tuning
    assert [*tuning.targets] == ["again/kernel"]
    assert "again/lora_a" in tuning.frozen


def test_the_trainer_refuses_the_run_of_another_loop(run_dir):
    with jr.Run(run_dir, {"w": ZEROS}, jr.Stream({"x": X}, batch_size=8), steps=1) as run:
        for _ in run:
            run.state = {"w": ZEROS + 1}
    with pytest.raises(jr.Refused, match=r"task\.name: null"):
        train(run_dir)


def test_names_from_elsewhere_and_mistyped_ones_get_advice():
    with pytest.raises(jr.Refused, match=r"task\.name=llama"):
        find_family("qwen3")
    with pytest.raises(jr.Refused, match=r"'linnen', which is not an argument.*linen"):
        find_family(f"{__name__}:mistyped")
    with pytest.raises(jr.Refused, match="is the default"):
        ModelDef(Net, lora_config=LoraConfig(targets=["all-linear"]))
