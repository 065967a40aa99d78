"""The task `llama` by itself. Other tests compare it with `transformers`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.checkpoint import leaves
from jaxresume.config.load import load
from jaxresume.data.sources import Arrays
from jaxresume.job import prepare
from jaxresume.tasks import gpt, llama, next_token
from jaxresume.tasks.find import find_family
from jaxresume.tasks.layers import linear
from jaxresume.tasks.llama_model import Llama, RMSNorm, Shape
from jaxresume.tools.plan import abstract
from jaxresume.training.flops import count
from jaxresume.training.program import Program
from tests.support.configs import train_until
from tests.support.runs import assert_same_run, bits, history

SMALL = {"layers": 2, "heads": 4, "kv_heads": 2, "width": 16, "hidden": 24}
EXTRAS = {"qkv_bias": True, "out_bias": True, "mlp_bias": True, "qk_norm": True, "head_size": 6}
SHAPE = Shape(vocab_size=32, context=8, **SMALL, **EXTRAS)
SCALING = {
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}
TOKENS = jnp.arange(8)[None]


def data(length=8):
    return jr.TaskData("llama", Arrays({"tokens": np.zeros((1, length + 1), "int32")}), None)


def shapes_of(build):
    model = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    params = leaves.named(nnx.to_pure_dict(nnx.state(model, nnx.Param)))
    return {name: leaf.shape for name, leaf in params.items()}


@pytest.fixture(scope="module")
def model():
    """With weights large enough for attention to matter."""
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(SHAPE, nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: jnp.float32(rng.normal(0, 0.5, x.shape)), state))


@pytest.mark.parametrize(
    ("keys", "published"),
    [
        (
            {"layers": 30, "heads": 9, "kv_heads": 3, "width": 576, "hidden": 1536}
            | {"vocab_size": 49152, "tie_embeddings": True},
            134_515_008,
        ),
        (
            {"layers": 32, "heads": 32, "kv_heads": 8, "width": 4096, "hidden": 14336}
            | {"vocab_size": 128256},
            8_030_261_248,
        ),
    ],
    ids=["SmolLM2-135M", "Llama-3.1-8B"],
)
def test_it_has_the_published_number_of_weights(keys, published):
    assert sum(map(np.prod, shapes_of(llama.make_task(data(), **keys).model).values())) == published


def test_the_leaves_are_stacked_under_hugging_faces_names():
    attention = {"q": (16, 24), "k": (16, 12), "v": (16, 12), "o": (24, 16)}
    layers = {f"self_attn/{name}_proj": size for name, size in attention.items()}
    layers |= {"mlp/gate_proj": (16, 24), "mlp/up_proj": (16, 24), "mlp/down_proj": (24, 16)}
    assert shapes_of(lambda rngs: Llama(SHAPE, rngs)) == {
        "embed_tokens/embedding": (32, 16),
        "layers/input_layernorm/scale": (2, 16),
        "layers/post_attention_layernorm/scale": (2, 16),
        "layers/self_attn/q_norm/scale": (2, 6),
        "layers/self_attn/k_norm/scale": (2, 6),
        **{f"layers/{name}/kernel": (2, *size) for name, size in layers.items()},
        **{f"layers/{name}/bias": (2, size[1]) for name, size in layers.items()},
        "norm/scale": (16,),
        "lm_head/kernel": (16, 32),
    }


def test_the_program_is_no_longer_for_more_layers():
    def lines(layers):
        task = llama.make_task(data(), **{**SMALL, "layers": layers})
        gradient = nnx.grad(lambda model: task.loss(model, {"tokens": TOKENS}, None).values.sum())
        return str(jax.make_jaxpr(lambda: gradient(task.model(nnx.Rngs(0))))()).count(" = ")

    assert lines(2) == lines(8)


def test_a_token_sees_only_the_earlier_ones_of_its_document(model):
    apply = nnx.jit(Llama.__call__)
    changed = np.abs(apply(model, TOKENS) - apply(model, TOKENS.at[0, 5].set(15))).max(-1)[0] > 0
    assert changed.tolist() == [False] * 5 + [True] * 3
    segments, positions = jnp.array([[[1, 1, 1, 2, 2, 2, 2, 0]], [[0, 1, 2, 0, 1, 2, 3, 0]]])
    packed = apply(model, TOKENS, segments=segments, positions=positions)[:, 3:7]
    assert np.allclose(packed, apply(model, jnp.roll(TOKENS, -3))[:, :4], atol=1e-5)
    assert not np.allclose(packed, apply(model, TOKENS)[:, 3:7], atol=1e-3)


def test_the_loss_is_that_of_the_logits_on_the_targets_that_count(model):
    packed = {
        "segments": jnp.array([[1, 1, 1, 2, 2, 2, 2, 0]]),
        "positions": jnp.array([[0, 1, 2, 0, 1, 2, 3, 0]]),
    }
    batch = {"tokens": TOKENS, "loss_mask": jnp.array([[0, 0, 1, 1, 0, 1, 1, 1]]), **packed}
    loss = nnx.jit(lambda model: vars(next_token.loss(model, batch, None)))(model)
    logits = nnx.jit(Llama.__call__)(model, TOKENS, **packed)[0, :-1]
    assert loss["weights"].astype(int).tolist() == [[0, 1, 0, 0, 1, 1, 0]]
    expected = -np.asarray(jax.nn.log_softmax(logits))[np.arange(7), np.arange(1, 8)]
    np.testing.assert_allclose(loss["values"][0], expected, atol=1e-5)


def test_only_remat_computes_products_again(model):
    def flops(remat, transform=nnx.grad):
        same = nnx.clone(model)
        same.shape = dataclasses.replace(SHAPE, remat=remat, attention="xla")
        return count(jax.make_jaxpr(transform(lambda model: model(TOKENS).sum()))(same).jaxpr)

    forward = flops(False, lambda function: function)
    assert flops(False) == 3 * forward
    assert flops(True) > 3.5 * forward


def test_a_projections_gradients_are_those_of_a_plain_product():
    x, kernel = np.random.default_rng(0).normal(size=(2, 3, 3, 3))

    def gradients(product):
        def total(x, kernel):
            return jnp.sin(product(x, kernel, (((2,), (0,)), ((), ())))).sum()

        return jax.jit(jax.grad(total, (0, 1)))(x, kernel[0])

    for ours, plain in zip(
        gradients(linear.dot_general), gradients(jax.lax.dot_general), strict=True
    ):
        np.testing.assert_allclose(ours, plain, atol=1e-5)


def test_a_norm_in_float16_does_not_overflow():
    norm = jax.tree.map(jnp.float16, RMSNorm(4, 1e-5))
    normed = jax.jit(norm)(jnp.full(4, 60_000, jnp.float16))
    assert (normed.dtype, normed.tolist()) == (jnp.float16, [1] * 4)


@pytest.mark.parametrize("family", [llama, gpt])
def test_the_flops_are_those_of_the_model_less_the_masked_half_of_attention(family):
    task = family.make_task(data(), layers=2, heads=2, width=16, attention="xla")
    jaxpr = jax.make_jaxpr(lambda: task.model(nnx.Rngs(0))(TOKENS))().jaxpr
    assert task.flops_per_example == count(jaxpr) - 2 * (2 * 8 * 8 * 16)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kv_heads": 3}, "task.kv_heads 3 must divide task.heads 4"),
        ({"kv_heads": 8}, "task.kv_heads 8 must divide task.heads 4"),
        ({"heads": 3}, "must divide task.width 128, or set task.head_size"),
        ({"head_size": 7}, "task.head_size to an even number"),
        ({"context": 4}, "task.context 4 is too short"),
        ({"sliding_window": 11}, "sliding_window of 11 tokens, which is not implemented"),
        ({"norm_epsilon": 0}, "task.norm_epsilon must be greater than 0"),
        ({"model_type": "gemma"}, "task.model_type must be 'llama'"),
        ({"attention": "cudnn"}, "needs an NVIDIA GPU"),
        ({"rope_scaling": "yarn"}, "task.rope_scaling must be a mapping"),
        ({"rope_scaling": {"factor": 2}}, "task.rope_scaling.low_freq_factor is missing"),
        ({"rope_scaling": {**SCALING, "beta": 1}}, "Unknown key task.rope_scaling.beta"),
        ({"rope_scaling": {**SCALING, "factor": 0}}, "task.rope_scaling.factor must be greater"),
        ({"rope_scaling": {**SCALING, "high_freq_factor": 1}}, "must be larger than low_freq"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(tmp_path, keys, message):
    with pytest.raises(jr.Refused, match=message):
        prepare({**config(tmp_path), "task": {"name": "llama", **keys}}, ())


def config(folder):
    (folder / "text.txt").write_text("the cat sat on the mat. " * 40)
    return {
        "run_dir": str(folder / "run"),
        "task": {"name": "llama", **SMALL, "rope_scaling": SCALING},
        "data": {"train": str(folder / "text.txt"), "sequence_length": 12, "batch_size": 8},
        "train": {"steps": 30},
        "optimizer": {"learning_rate": 2e-2},
        "checkpoint": {"every_epochs": None},
    }


def test_it_learns_a_text_and_resumes_to_the_same_bits(tmp_path):
    values = config(tmp_path)
    result = jr.train(values, [f"run_dir={tmp_path}/baseline", "eval.prompt=the c"])
    train_until(3, values)
    jr.train(values)
    assert_same_run(tmp_path / "run", tmp_path / "baseline")
    assert history(tmp_path / "run")[-1]["loss"] < 1.5
    assert result.sample.startswith("the c")
    assert result.model(np.zeros((1, 3), int)).dtype == jnp.float32


def test_it_is_planned_without_its_data(tmp_path):
    values = load(config(tmp_path), ["data.train=gs://far/away", "data.packing=documents"])
    task, assumption = abstract.offline_task(values, find_family("llama"))
    assert sorted(task.train[0]) == ["positions", "segments", "tokens"]
    assert "task.vocab_size" in assumption
    assert (task.tokens_per_example, task.memory_advice) == (12, ["task.remat=true"])


def two_steps(folder, devices, *overrides):
    job = prepare(config(folder), ["optimizer.name=sgd", "task.vocab_size=1100", *overrides])
    program = Program(job.task, job.config, jax.devices()[:devices])
    rng, state = np.random.default_rng(0), program.initial_state()
    step = program.train_step(2)
    for _ in range(2):
        batch = {
            "tokens": rng.integers(0, 1100, (8, 13), "int32"),
            "example_mask": np.ones(8, bool),
        }
        state, metrics = step(state, jax.device_put(batch, program.batch_sharding))
        assert not metrics["skipped"]
    return state["params"], metrics["loss"], metrics["gradient_norm"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        (["mesh.fsdp=2", "mesh.tensor=2", "train.microbatch_size=4", "task.remat=true"], 1e-5),
        (["train.precision=float16", "mesh.tensor=4"], 2e-3),
        (["train.precision=bfloat16", "mesh.fsdp=4"], 2e-2),
    ],
    ids=str,
)
def test_the_mesh_and_the_precision_change_only_the_rounding(tmp_path, overrides, tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10),
        two_steps(tmp_path, 4, *overrides),
        two_steps(tmp_path, 1),
    )


@pytest.mark.full
@pytest.mark.parametrize("task", ["llama", "gpt"])
def test_fixed_reduction_gives_the_same_bits_on_any_number_of_devices(tmp_path, task):
    overrides = ["train.fixed_reduction=true", "train.microbatch_size=2"]
    overrides += [f"task={{name: {task}, layers: 1, width: 16, vocab_size: 1100}}"]
    one, four = (bits(two_steps(tmp_path, count, *overrides)) for count in (1, 4))
    assert one == four
