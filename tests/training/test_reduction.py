import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.tasks import classifier, gpt, mlp
from jaxresume.training.program import Program
from tests.support import task as with_batch_norm
from tests.support.runs import bits

ROWS = 24


def transformer():
    return jr.Task(lambda rngs: gpt.GPT(gpt.Shape(256, 32, 1, 4, 64, 0.2), rngs), gpt._loss)


def perceptron():
    return jr.Task(lambda rngs: mlp.MLP([6, 64, 64, 4], 0.2, rngs), classifier.loss)


def program_on(devices, task, *overrides):
    config = {"run_dir": "r", "task": {"name": "t"}, "data": {"batch_size": ROWS}}
    overrides = ["train.steps=9", "optimizer.clip_norm=0.1", *overrides]
    return Program(task, load(config, overrides), jax.devices()[:devices])


def make_batch(seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.normal(size=(rows, 6)).astype("float32"),
        "y": rng.integers(0, 3, rows, "int32"),
        "tokens": rng.integers(0, 256, (rows, 33), "int32"),
        "example_mask": np.arange(rows) < rows - 5 * seed,
    }


def trained(program):
    state, train, results = program.initial_state(), program.train_step(9), []
    for seed in range(3):
        batch = jax.device_put(make_batch(seed), program.batch_sharding)
        state, metrics = train(state, batch)
        results.append(metrics)
    return state, results, program.eval_step(state["params"], state["model_state"], batch, 0)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (with_batch_norm.make_task, ["train.microbatch_size=6"]),
        pytest.param(
            with_batch_norm.make_task,
            ["train.microbatch_size=2", "train.precision=bfloat16"],
            marks=pytest.mark.full,
        ),
        pytest.param(transformer, ["train.microbatch_size=3"], marks=pytest.mark.full),
    ],
)
def test_fixed_reduction_gives_the_same_bits_on_any_number_of_devices(task, options):
    programs = [program_on(n, task(), "train.fixed_reduction=true", *options) for n in (1, 2, 4)]
    one, two, four = (bits(trained(program)) for program in programs)
    assert one == two == four


def test_a_single_microbatch_on_each_device_gives_those_bits_too():
    def loss(model, batch, rngs):
        x, y = batch["tokens"][:, :11] % 8, batch["tokens"][:, 1:12] % 8
        return jr.Loss(optax.softmax_cross_entropy_with_integer_labels(model(x), y), y > 0)

    task = jr.Task(lambda rngs: nnx.Embed(8, 8, rngs=rngs), loss)
    options = ["train.fixed_reduction=true", "train.microbatch_size=6"]
    two, four = (bits(trained(program_on(n, task, *options))) for n in (2, 4))
    assert two == four


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (perceptron, ["train.microbatch_size=6", "train.ema_decay=0.9"]),
        pytest.param(transformer, ["train.microbatch_size=3"], marks=pytest.mark.full),
        pytest.param(
            lambda: with_batch_norm.make_task(width=512),
            ["train.microbatch_size=2", "train.precision=bfloat16"],
            marks=pytest.mark.full,
        ),
        *(
            pytest.param(
                perceptron,
                ["train.microbatch_size=3", f"optimizer.name={name}"],
                marks=pytest.mark.full,
            )
            for name in ("sgd", "lion", "rmsprop", "adabelief", "schedule_free_adamw")
        ),
    ],
)
def test_fixed_reduction_gives_those_bits_under_fsdp_too(task, options):
    options = ["train.fixed_reduction=true", *options]
    alone = bits(trained(program_on(1, task(), *options)))
    for fsdp in (2, 4):
        result = trained(program_on(4, task(), *options, f"mesh.fsdp={fsdp}"))
        largest = max(jax.tree.leaves(result[0]["params"]), key=jnp.size)
        assert largest.addressable_shards[0].data.size == largest.size // fsdp
        assert bits(result) == alone


def test_it_computes_what_the_usual_reduction_does_which_is_not_exact():
    usual = ("train.microbatch_size=4", "optimizer.name=sgd", "optimizer.learning_rate=1")
    one, four = (trained(program_on(devices, perceptron(), *usual)) for devices in (1, 4))
    fixed = trained(program_on(2, perceptron(), *usual, "train.fixed_reduction=true"))
    assert bits(one) != bits(four)
    for other in (four, fixed):
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), one, other
        )


def test_side_by_side_passes_average_their_statistics():
    options = ("train.microbatch_size=6", "train.fixed_reduction=true")
    program, batch = program_on(4, with_batch_norm.make_task(), *options), make_batch(2)
    state, _ = program.train_step(9)(program.initial_state(), batch)
    three_real_passes = batch["x"][:18].sum(0) / 3
    np.testing.assert_allclose(state["model_state"]["seen"], three_real_passes, rtol=1e-5)


@pytest.mark.full
def test_its_memory_grows_with_the_logarithm_of_the_microbatches_and_not_with_devices():
    def copies_of_the_weights(devices, microbatches):
        options = ["train.microbatch_size=1", f"data.batch_size={microbatches}"]
        task = with_batch_norm.make_task(width=20_000)
        program = program_on(devices, task, "train.fixed_reduction=true", *options)
        state = program.initial_state.eval_shape()
        batch = jax.device_put(make_batch(0, microbatches), program.batch_sharding)
        memory = program.train_step(9).lower(state, batch).compile().memory_analysis()
        return memory.temp_size_in_bytes / sum(x.size * 4 for x in jax.tree.leaves(state["params"]))

    few = copies_of_the_weights(1, 4)
    assert copies_of_the_weights(1, 256) <= few + 2 * 6
    assert copies_of_the_weights(4, 16) <= few + 1


@pytest.mark.parametrize(
    ("devices", "override", "message"),
    [
        (4, "mesh.tensor=2", r"mesh\.tensor=1"),
        (3, "train.microbatch_size=2", "Use 1, 2, 4 devices"),
        (4, "train.microbatch_size=12", r"Use 1, 2 devices, or train\.microbatch_size=6"),
    ],
)
def test_where_it_cannot_hold_it_says_what_would(devices, override, message):
    with pytest.raises(jr.Refused, match=message):
        program_on(
            devices,
            transformer(),
            "train={steps: 1, fixed_reduction: true, microbatch_size: 6}",
            override,
        )


@pytest.mark.parametrize("name", ["lamb", "adafactor", "muon"])
def test_under_fsdp_it_refuses_an_optimizer_that_sums_over_a_weight(name):
    options = ("train.fixed_reduction=true", "train.microbatch_size=6", f"optimizer.name={name}")
    program_on(4, perceptron(), *options)
    with pytest.raises(jr.Refused, match=r"norms or products of whole weights.*mesh\.fsdp=1"):
        program_on(4, perceptron(), *options, "mesh.fsdp=2")


def test_under_fsdp_each_device_holds_only_its_share_from_the_start():
    program = program_on(4, perceptron(), "mesh.fsdp=-1")
    state, losses, _ = trained(program)
    for tree in (program.initial_state(), state):
        for leaf in filter(jnp.ndim, jax.tree.leaves(tree)):
            assert {shard.data.size for shard in leaf.addressable_shards} == {leaf.size // 4}
    memory = program.initial_state.lower().compile().memory_analysis()
    assert memory.output_size_in_bytes < sum(x.nbytes for x in jax.tree.leaves(state)) / 3
    whole = trained(program_on(1, perceptron()))[1]
    assert [m["loss"].item() for m in losses] == pytest.approx(
        [m["loss"].item() for m in whole], rel=1e-5
    )
