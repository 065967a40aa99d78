"""Groups of weights with their own optimizer, and what Muon leaves to Adam."""

import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.checkpoint.leaves import named
from jaxresume.config.schema import LoraConfig, OptimizerConfig
from jaxresume.job import prepare
from jaxresume.tasks import gpt, llama_model, mlp, resnet
from jaxresume.tools.compare import compare
from jaxresume.tools.export import export
from jaxresume.training import groups, muon, optimizer, subtrees
from jaxresume.training.model import ModelDef
from tests.support.configs import mlp_config, train_until
from tests.support.runs import assert_same_run, bits

full = pytest.mark.full


def llama(tied=False):
    shape = llama_model.Shape(11, 4, 2, 2, 1, 4, 8, 12, tie_embeddings=tied, qkv_bias=True)
    return lambda rngs: llama_model.Llama(shape, rngs)


def small_mlp(rngs):
    return mlp.MLP([3, 4, 5, 2], 0.0, rngs)


class Own(nnx.Module):
    """Its output layer has no telling name, and is not the last in the alphabet."""

    def __init__(self, rngs, outputs=11):
        self.table = nnx.Embed(11, 8, rngs=rngs)
        self.pos_embed = nnx.Param(jnp.zeros((4, 8)))
        self.query = nnx.LinearGeneral(8, (2, 3), rngs=rngs)
        self.merge = nnx.LinearGeneral((2, 3), 8, axis=(-2, -1), rngs=rngs)
        self.final = nnx.Linear(8, outputs, rngs=rngs) if outputs else None


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        init = nn.with_partitioning(nn.initializers.normal(), ("embed", "mlp"))
        return nn.Dense(3, name="a")(nn.Dense(4, kernel_init=init, name="b")(x))


def draw(model_def, seed):
    shapes = jax.eval_shape(model_def.initial, jax.random.key(0))[0]
    generator = np.random.default_rng(seed)
    drawn = jax.tree.map(lambda x: generator.normal(size=x.shape).astype("float32"), shapes)
    return model_def.tuning.trained(drawn)


def changes_of(built, params, gradients, count=2):
    """By name, those of the last of `count` updates."""

    def run():
        state = built.init(params)
        for _ in range(count):
            changes, state = built.update(gradients, state, params)
        return changes

    return named(jax.jit(run)())


def changes_with(model_def, **keys):
    config = OptimizerConfig(**keys)
    built = groups.divide(config, model_def).optimizer(optimizer.schedule(config, 2), trial=True)
    return changes_of(built, draw(model_def, 0), draw(model_def, 1))


def test_each_group_gets_what_its_optimizer_alone_would_give():
    model_def = ModelDef(small_mlp)
    given = [
        {"match": "bias", "weight_decay": 0},
        {"match": "layers/2", "name": "sgd", "learning_rate": 2, "momentum": 0.5},
    ]
    keys = {"learning_rate": 0.1, "final_learning_rate": 0.02, "schedule": "linear"}
    found = changes_with(model_def, **keys, weight_decay=0.3, b1=0.7, groups=given)
    main, high = optax.linear_schedule(0.1, 0.02, 2), optax.linear_schedule(2, 0.4, 2)
    for alone, names in (
        (optax.adamw(main, b1=0.7, weight_decay=0), ["0/bias", "1/bias", "2/bias"]),
        (optax.sgd(high, momentum=0.5), ["2/kernel"]),
        (optax.adamw(main, b1=0.7, weight_decay=0.3), ["0/kernel", "1/kernel"]),
    ):
        expected = changes_of(alone, draw(model_def, 0), draw(model_def, 1))
        for name in names:
            np.testing.assert_allclose(found[f"layers/{name}"], expected[f"layers/{name}"], 1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"match": "kernal"}], r"groups\.0\.match: 'kernal' matches none.*kernel"),
        ([{"match": ["bias", "nothing"]}], "'nothing' matches none"),
        ([{"match": "layers/0"}], "only weights that train.freeze"),
        ([{"match": "bias"}, {"match": "1/bias"}], r"groups\.1\.match: earlier groups have taken"),
        ([{"match": "bias", "name": "adma"}], r"Unknown optimizer\.groups\.0\.name"),
        ([{"match": "bias", "weight_decy": 0}], r"mean optimizer\.groups\.0\.weight_decay"),
        ([{"match": "bias", "name": "muon", "weight_decay": 1}], "Write adam_weight_decay"),
    ],
)
def test_a_group_that_cannot_work_is_refused(given, message):
    with pytest.raises(jr.Refused, match=message):
        changes_with(ModelDef(small_mlp, freeze=["layers/0"]), groups=given)


def test_groups_are_refused_beside_a_tasks_own_optimizer(tmp_path):
    (tmp_path / "own.py").write_text(
        "import jaxresume as jr, optax\n"
        "def make(): return jr.Task(lambda rngs: 0, lambda *_: 0, optimizer=optax.sgd)\n"
    )
    config = {**mlp_config(tmp_path), "task": {"name": f"{tmp_path}/own.py:make"}}
    with pytest.raises(jr.Refused, match=r"optimizer\.groups cannot apply"):
        prepare(config, ["optimizer.groups.0.match=bias"])


LLAMA_HIDDEN = {
    *(f"layers/self_attn/{x}_proj/kernel" for x in "qkvo"),
    *(f"layers/mlp/{x}_proj/kernel" for x in ("gate", "up", "down")),
}


@pytest.mark.parametrize(
    ("build", "hidden"),
    [
        (llama(), LLAMA_HIDDEN),
        (llama(tied=True), LLAMA_HIDDEN),
        (
            lambda rngs: gpt.GPT(gpt.Shape(11, 4, 1, 2, 8, 0.0), rngs),
            {f"blocks/0/{x}/kernel" for x in ("qkv", "attention_out", "mlp_in", "mlp_out")},
        ),
        (small_mlp, {"layers/0/kernel", "layers/1/kernel"}),
        (
            lambda rngs: resnet.ResNet(3, (2, 4), 1, 5, rngs),
            {
                f"{x}/conv/kernel"
                for x in ("stem", "blocks/0/first", "blocks/0/second", "blocks/0/shortcut")
            },
        ),
        (Own, {"query/kernel", "merge/kernel"}),
        (lambda rngs: Own(rngs, outputs=3), {"query/kernel", "merge/kernel"}),
        (lambda rngs: Own(rngs, outputs=0), {"query/kernel", "merge/kernel"}),
        (jr.linen(InLinen(), np.zeros((1, 2), "float32")), {"b/kernel/value"}),
    ],
    ids=["llama", "tied", "gpt", "mlp", "resnet", "own", "own classifier", "own tied", "linen"],
)
def test_muon_gets_the_hidden_matrices_only(build, hidden):
    assert {name for name, x in muon.hidden_matrices(ModelDef(build)).items() if x} == hidden


@pytest.mark.parametrize(
    ("build", "lora", "keys"),
    [
        (llama(), LoraConfig(rank=2, targets=["q_proj", "lm_head"], also_train=["norm"]), {}),
        (Own, None, {}),
        pytest.param(llama(), None, {}, marks=full),
        pytest.param(llama(), None, {"layer_by_layer": False}, marks=full),
        pytest.param(llama(), None, {"groups": [{"match": ["mlp", "lm_head"]}]}, marks=full),
    ],
)
def test_muon_updates_each_layers_matrix_as_if_it_stood_alone(build, lora, keys):
    model_def = ModelDef(build, lora_config=lora)
    rates = {"learning_rate": 0.1, "adam_learning_rate": 0.01, "schedule": "linear"}
    found = changes_with(model_def, name="muon", **rates, **keys)

    def apart(tree):
        """Muon's weights as plain matrices, and Adam's as vectors."""
        matrices = {"query/kernel": (1, 8, 6), "merge/kernel": (1, 6, 8)}
        pieces = {}
        for name, x in subtrees.by_name(tree).items():
            is_stack = name.startswith("layers/") and x.ndim == 3
            pieces[name] = list(x if is_stack else x.reshape(matrices.get(name, (1, -1))))
        return pieces

    peaks = [optax.linear_schedule(peak, 0, 2) for peak in (0.1, 0.01)]
    plain = optax.contrib.muon(peaks[0], adam_learning_rate=peaks[1])
    expected = changes_of(plain, *(apart(draw(model_def, seed)) for seed in (0, 1)))
    found = named(apart(found))
    assert found.keys() == expected.keys()
    for name, change in expected.items():
        np.testing.assert_allclose(found[name], change, atol=2e-6, err_msg=name)


def test_muons_adam_spares_biases_if_only_matrices_decay():
    model_def, keys = ModelDef(small_mlp), {"name": "muon", "decay_only_matrices": True}
    plain, decayed = (changes_with(model_def, **keys, adam_weight_decay=x) for x in (0, 1))
    assert [x for x in plain if not np.allclose(plain[x], decayed[x])] == ["layers/2/kernel"]


@full
def test_a_muon_run_from_before_the_recipe_goes_on_as_optax_has_it(tmp_path, run_dir):
    config = {**mlp_config(tmp_path), "optimizer": {"name": "muon"}}
    earlier = "optimizer.muon_hidden_only=false"
    baseline = jr.train(config, [earlier, f"run_dir={tmp_path}/baseline"])
    train_until(3, config, earlier)
    assert bits(jr.train(config).state) == bits(baseline.state)
    plain = optax.contrib.muon(lambda _: 0.0).init(baseline.state["params"])
    assert named(plain).keys() == named(baseline.state["optimizer"]).keys()
    assert prepare(config, [f"run_dir={tmp_path}/new"]).config.optimizer.muon_hidden_only


@full
def test_a_run_with_groups_resumes_and_its_rates_may_change(tmp_path, run_dir, caplog):
    caplog.set_level(logging.INFO, "jaxresume")
    config = mlp_config(tmp_path)
    del config["data"]["eval"]
    head = {"match": "layers/2", "name": "schedule_free_sgd", "learning_rate": 0.5}
    config |= {"train": {"steps": 8}, "optimizer": {"clip_norm": 1, "groups": [head]}}
    baseline = jr.train(config, [f"run_dir={tmp_path}/baseline"])
    assert "groups.0 gets schedule_free_sgd with learning_rate=0.5: layers/2/bias" in caplog.text
    train_until(3, config)
    jr.train(config)
    assert_same_run(run_dir, tmp_path / "baseline")

    used = named(nnx.to_pure_dict(nnx.state(baseline.model, nnx.Param)))
    trained = named(baseline.state["params"])
    averaged = [name for name in used if not np.array_equal(used[name], trained[name])]
    assert averaged == ["layers/2/bias", "layers/2/kernel"]
    export(run_dir, tmp_path / "weights.npz", only="params")
    assert bits(dict(np.load(tmp_path / "weights.npz"))) == bits(used)

    slower = ["train.steps=9", "optimizer.groups.0.learning_rate=0.1"]
    with pytest.raises(jr.Refused, match=r"(?s)0\.5 to 0\.1 at step 9.*-change optimizer\.groups"):
        jr.train(config, slower)
    for other in ("0.match=layers/1", "0.name=adamw", "1.match=bias"):
        with pytest.raises(jr.Refused, match=rf"(?s)groups\.{other[:6]}.*No consent can allow"):
            jr.train(config, [f"optimizer.groups.{other}"], allow_change=["optimizer"])
    assert jr.train(config, slower, allow_change=["optimizer.groups"]).step == 9
    differing = compare(tmp_path / "baseline", run_dir).config
    assert [key for key in differing if "groups" in key] == ["optimizer.groups.0.learning_rate"]


@full
def test_groups_keep_their_bits_under_fsdp_with_a_fixed_reduction(tmp_path):
    config = mlp_config(tmp_path)
    config["task"]["hidden"] = [64, 64]
    config["train"] = {"steps": 4, "fixed_reduction": True, "microbatch_size": 4}
    config["optimizer"] |= {"clip_norm": 0.5, "groups": [{"match": "layers/1", "name": "lion"}]}
    whole, cut = (
        jr.train(config, [f"run_dir={tmp_path}/{fsdp}", f"mesh.fsdp={fsdp}"]).state
        for fsdp in (1, 4)
    )
    assert bits(whole) == bits(cut)
    moment = named(cut["optimizer"])["group_0/0/mu/layers/1/kernel"]
    assert moment.sharding == cut["params"]["layers"][1]["kernel"].sharding
    assert not moment.sharding.is_fully_replicated
    with pytest.raises(jr.Refused, match=r"cannot hold with mesh\.fsdp and this optimizer"):
        jr.train(config, ["mesh.fsdp=4", "optimizer.groups.0.name=lamb"])


def test_a_group_may_name_adapters():
    model_def = ModelDef(llama(), lora_config=LoraConfig(rank=2, targets=["q_proj"]))
    given = [{"match": "*lora_b", "learning_rate": 16}]
    found = changes_with(model_def, name="sgd", learning_rate=1, groups=given)
    gradients = named(draw(model_def, 1))
    factors = {name[-6:]: float(np.mean(x / gradients[name])) for name, x in found.items()}
    assert factors == pytest.approx({"lora_a": -1, "lora_b": -16})
