"""Adapters and frozen weights in the step, for every way in which a model may use a weight."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.checkpoint.leaves import map_named, named
from jaxresume.config.load import load
from jaxresume.training import flops, lora, subtrees
from jaxresume.training.model import ModelDef
from jaxresume.training.program import Program
from tests.support.runs import bits

LORA = "train.lora={rank: 2, alpha: 6}"
KEY = jax.random.key(0)


class Net(nnx.Module):
    def __init__(self, rngs, width=8):
        self.table = nnx.Embed(4, width, rngs=rngs)
        self.body = nnx.List([nnx.Linear(size, width, rngs=rngs) for size in (6, width)])
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.lm_head = nnx.Linear(width, 6, rngs=rngs)

    def __call__(self, x):
        hidden = self.norm(self.body[0](x)) + self.table.embedding[0]
        return self.lm_head(jnp.tanh(self.body[1](jnp.tanh(hidden))))


class Renamed(nnx.Linear):
    pass


class Doubling(nnx.Linear):
    def __call__(self, x):
        return 2 * x @ self.kernel[...]


class Stack(nnx.Module):
    def __init__(self, rngs):
        make = nnx.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)))
        self.layers = make(jax.random.split(rngs(), 3))

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, layer: (jnp.tanh(layer(x)), None)))(x, self.layers)[0]


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(6, (2,))(x.reshape(-1, 3, 2))
        return nn.MultiHeadDotProductAttention(2)(x).mean(1)


class EveryUse(nnx.Module):
    def __init__(self, rngs):
        self.called, self.read = nnx.Linear(6, 6, rngs=rngs), nnx.Linear(6, 6, rngs=rngs)
        self.renamed, self.doubling = Renamed(6, 6, rngs=rngs), Doubling(6, 6, rngs=rngs)
        self.tied = nnx.Linear(6, 6, rngs=rngs)
        self.tied.kernel = self.called.kernel
        self.general = nnx.LinearGeneral(6, (3, 2), rngs=rngs)
        self.conv = nnx.Conv(2, 2, (3,), rngs=rngs)
        self.einsum = nnx.Einsum("bhd,hdw->bw", (3, 2, 6), rngs=rngs)
        self.stack, self.table = Stack(rngs), nnx.Embed(6, 6, rngs=rngs)
        self.w = nnx.Param(jnp.eye(6))
        self.linen = jr.linen(Attending(), np.zeros((1, 6), "float32"))(rngs)

    def __call__(self, x):
        assert isinstance(self.renamed, Renamed)
        assert (self.read.kernel.shape, self.read.kernel.ndim) == ((6, 6), 2)
        x = self.called(x) @ self.read.kernel + self.tied(x) @ self.read.kernel.T
        x = self.einsum(self.conv(self.general(self.doubling(self.renamed(x)) / 4)))
        return self.linen(self.table.attend(self.stack(x)) @ self.w[...])


def loss(model, batch, rngs):
    return jr.Loss((model(batch["x"]).astype("float32") - batch["y"]) ** 2)


def make_batch():
    x, y = np.random.default_rng(0).normal(size=(2, 8, 6)).astype("float32")
    return {"x": x, "y": y, "example_mask": np.ones(8, bool)}


def configured(*overrides):
    config = {"run_dir": "r", "task": {"name": "t"}, "data": {"batch_size": 8}}
    return load(config, ["train.steps=9", *overrides])


def build(*overrides, model=Net, devices=1, **task):
    return Program(jr.Task(model, loss, **task), configured(*overrides), jax.devices()[:devices])


def trained(program):
    return {x[7:] for x in named({"params": program.abstract_state["params"]})} - {
        x[7:] for x in program.frozen
    }


def random_like(shapes):
    generator = np.random.default_rng(0)
    return jax.tree.map(lambda x: generator.normal(0, 0.25, x.shape).astype(x.dtype), shapes)


def made_up_state(program):
    """Drawing the initial weights would take longer to compile than the step does."""
    shapes = program.abstract_state
    state = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    state["params"] = random_like(shapes["params"])
    return jax.device_put(state, jax.tree.map(lambda x: x.sharding, shapes))


def test_however_a_weight_is_used_the_model_computes_with_its_adapter_added():
    config = configured("train.lora={rank: 2, alpha: 6, targets: '*'}").train.lora
    adapted, plain = ModelDef(EveryUse, lora_config=config), ModelDef(EveryUse)
    params, others = random_like(jax.eval_shape(adapted.initial, KEY))
    base, adapters = lora.split(params)
    shapes = {name: x.shape for name, x in named(adapters).items()}
    assert {
        name[:-7]: (x, shapes[name[:-1] + "b"]) for name, x in shapes.items() if name[-1] == "a"
    } == {
        **dict.fromkeys(["called", "read", "renamed", "doubling", "general"], ((6, 2), (2, 6))),
        **dict.fromkeys(["einsum", "table/embedding", "w"], ((6, 2), (2, 6))),
        **{
            f"linen/MultiHeadDotProductAttention_0/{x}": ((6, 2), (2, 6))
            for x in ("query", "key", "value", "out")
        },
        "linen/Conv_0": ((4, 2), (2, 6)),
        "conv": ((6, 2), (2, 2)),
        "stack/layers": ((3, 6, 2), (3, 2, 6)),
    }

    def by_hand(adapters):
        values = named(adapters)

        def add(name, weight):
            a, b = (values.get(x) for x in lora.adapter_names(name))
            return weight if a is None else weight + 3 * (a @ b).reshape(weight.shape)

        return plain.assemble(map_named(add, base), others, KEY, training=True)

    def by_us(adapters):
        return adapted.assemble(lora.join(base, adapters), others, KEY, training=True)

    def differentiated(model):
        error = lambda x: loss(model(x), make_batch(), None).values.mean()  # noqa: E731
        return named(jax.jit(jax.value_and_grad(error))(adapters))

    expected = differentiated(by_hand)
    for name, found in differentiated(by_us).items():
        assert np.abs(found - expected[name]).max() < 1e-4 * np.abs(expected[name]).max(), name


@pytest.mark.full
def test_step_0_is_the_base_model():
    plain, adapted = build(), build(LORA)
    before, state = plain.initial_state(), adapted.initial_state()
    base, adapters = lora.split(state["params"])
    assert bits(base) == bits(before["params"])
    first, second = adapters["body"][0], adapters["body"][1]
    assert 0.7 * 6**-0.5 < np.abs(first["lora_a"]).max() <= 6**-0.5
    assert not np.allclose(first["lora_a"] * 6**0.5, second["lora_a"][:6] * 8**0.5)
    x = make_batch()["x"]
    outputs = [jax.jit(lambda m: m(x))(m) for m in (plain.model(before), adapted.model(state))]
    assert bits(outputs[0]) == bits(outputs[1])


def adapters_of(*layers):
    return {f"{layer}/lora_{x}" for layer in layers for x in "ab"}


HEAD = {"lm_head/kernel", "lm_head/bias"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], adapters_of("body/0", "body/1")),
        (["train.lora.targets=[body/1, lm_head]"], adapters_of("body/1", "lm_head")),
        (["train.lora.also_train=lm_head"], adapters_of("body/0", "body/1") | HEAD),
        (["train.lora.also_train=1/kernel"], adapters_of("body/0") | {"body/1/kernel"}),
        (["train.freeze=body/0"], adapters_of("body/1")),
        (["train.freeze=lora_a"], {"body/0/lora_b", "body/1/lora_b"}),
        (["train.lora=null", "train.freeze=[body, table, norm]"], HEAD),
    ],
)
def test_what_is_trained_is_what_has_optimizer_state_and_an_average(overrides, expected):
    program = build(LORA, "train.ema_decay=0.9", *overrides)
    state = program.abstract_state
    assert trained(program) == {*named(state["ema"])} == expected
    assert {*named(state["optimizer"][0].mu)} == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.freeze=*"], "leaves nothing to train. Remove a pattern"),
        ([LORA, "train.freeze=body"], "leaves nothing to train. train.lora freezes"),
        (["train.freeze=[norm, bdy]"], "'bdy' matches none .* nearest names: body/"),
        ([LORA, "train.lora.targets=[body, norm]"], "norm/scale, which cannot take an adapter"),
        ([LORA, "train.lora.also_train=head"], "also_train: 'head' matches none"),
        (["train.lora={targets: body, also_train: body}"], "also_train trains whole"),
        ([LORA, "train.lora.also_train=body"], "Its other matrices: lm_head/kernel, table/"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(jr.Refused, match=message):
        build(*overrides)


def test_a_model_with_adapters_of_its_own_keeps_them():
    class Own(nnx.Linear):
        def __init__(self, rngs):
            super().__init__(6, 6, rngs=rngs)
            self.lora_a, self.lora_b = nnx.Param(jnp.ones((6, 1))), nnx.Param(jnp.ones((1, 6)))

    with pytest.raises(jr.Refused, match="has a weight named lora_a already"):
        build(LORA, model=Own)
    program = build("train.freeze=[kernel, bias]", model=Own)
    state = made_up_state(program)
    assert bits(program.model(state).kernel[...]) == bits(state["params"]["kernel"])


def test_frozen_weights_pass_through_the_step_in_place_and_have_no_share_in_the_update():
    sgd = ("optimizer.name=sgd", "optimizer.learning_rate=1", "optimizer.clip_norm=0.01")
    program = build("train.freeze=[body, norm]", *sgd)
    state, train = made_up_state(program), program.train_step(9)
    state = train(state, make_batch())[0]  # The first step's inputs may be NumPy's own memory.
    before = jax.device_get(named(train(made_up_state(program), make_batch())[0]))
    places = {name: named(state)[name].unsafe_buffer_pointer() for name in program.frozen}
    traced = train.trace(state, make_batch()).jaxpr.jaxpr
    given, returned = (dict(zip(before, x, strict=False)) for x in (traced.invars, traced.outvars))
    assert all(returned[name] is given[name] for name in program.frozen)
    after = named(train(state, make_batch())[0])
    assert {name: after[name].unsafe_buffer_pointer() for name in places} == places
    moved = {name: np.sum((np.asarray(after[name]) - before[name]) ** 2) for name in before}
    assert {name for name in moved if name.startswith("params") and not moved[name]} == {*places}
    assert sum(moved[x] for x in moved if x.startswith("params")) == pytest.approx(1e-4, rel=1e-3)
    assert moved["model_state/norm/mean"] > 0  # Statistics go on, as in PyTorch.


def test_a_called_linear_layer_gets_no_gradient_and_no_copy_of_its_kernel():
    width = 512
    costs = {}
    for name, overrides in {"whole": [], "lora": [LORA]}.items():
        program = build(*overrides, model=functools.partial(Net, width=width))
        traced = program.train_step(9).trace(program.abstract_state, make_batch())
        costs[name] = flops.count(traced.jaxpr.jaxpr)
    assert costs["lora"] < 0.7 * costs["whole"]  # two of the three products, and the adapters
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < width * width * 4 / 2


def steps(program, count=2):
    state, train = made_up_state(program), program.train_step(9)
    for _ in range(count):
        state, metrics = train(state, make_batch())
        assert not metrics["skipped"]
    return state


class Named(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs, *axes):
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)
            return nnx.Linear(inputs, outputs, kernel_init=init, rngs=rngs)

        self.up, self.down = linear(6, 8, "embed", "mlp"), linear(8, 6, "mlp", "embed")

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


@functools.cache
def plain_lora_steps():
    return steps(build(LORA, "optimizer.name=sgd", "optimizer.learning_rate=0.1", model=Named))


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        (["mesh={data: 1, fsdp: 2, tensor: 2}", "train.microbatch_size=4"], 1e-6),
        (
            ["train.precision=float16", "train.fixed_reduction=true", "train.microbatch_size=2"],
            1e-3,
        ),
        (["train.precision=bfloat16", "mesh.fsdp=4"], 5e-3),
    ],
)
@pytest.mark.full
def test_adapters_train_alike_on_any_mesh_and_in_any_precision(overrides, tolerance):
    sgd = ("optimizer.name=sgd", "optimizer.learning_rate=0.1")
    found = named(steps(build(LORA, *sgd, *overrides, model=Named, devices=4))["params"])
    start = named(random_like(plain_lora_steps()["params"]))
    assert np.abs(np.asarray(found["up/lora_b"]) - start["up/lora_b"]).max() > 0.02
    for name, expected in named(plain_lora_steps()["params"]).items():
        assert found[name].dtype == np.float32
        np.testing.assert_allclose(found[name], expected, atol=tolerance)
    if "tensor" in overrides[0]:
        assert (
            found["up/lora_b"].sharding.spec[1] == found["down/lora_a"].sharding.spec[0] == "tensor"
        )


@pytest.mark.full
def test_a_task_s_optimizer_may_label_layers_that_are_frozen():
    labels = {"table": "slow", "body": "slow", "norm": "slow", "lm_head": "fast"}
    own = optax.partition({"slow": optax.sgd(0), "fast": optax.adam(0.1)}, labels)
    program = build(LORA, "train.lora.also_train=lm_head", optimizer=own)
    before, after = bits(made_up_state(program)["params"]), bits(steps(program, 1)["params"])
    assert {name for name in before if before[name] != after[name]} == HEAD
    by_weight = {**labels, "norm": {"scale": "slow", "bias": "fast"}}
    with pytest.raises(ValueError, match="gets only the weights that are trained"):
        build(LORA, optimizer=optax.partition({"slow": own, "fast": own}, by_weight))


def merged_by_hand(params, scale):
    values = named(params)
    adapters = lora.adapters_among(values)

    def with_adapter(name, weight):
        if name not in adapters:
            return weight
        return lora.merged_weight(weight, *(values[x] for x in adapters[name]), scale)

    return map_named(with_adapter, lora.split(params)[0])


@pytest.mark.full
def test_the_trained_model_s_kernels_read_and_write_as_plain_ones():
    program = build(LORA)
    state = random_like(program.abstract_state)
    model, merged = program.model(state), merged_by_hand(state["params"], scale=3)
    assert bits(nnx.to_pure_dict(nnx.state(model, nnx.Param))) == bits(merged)
    layer = model.body[0]
    layer.kernel[1:] = 0
    np.testing.assert_allclose(
        layer(np.ones(6)), merged["body"][0]["kernel"][0] + layer.bias[...], atol=1e-6
    )
    assert (
        subtrees.by_name(lora.join(*lora.split(state["params"]))).keys()
        == named(state["params"]).keys()
    )
