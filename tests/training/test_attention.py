import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.config.schema import MeshConfig
from jaxresume.tasks.layers import attention_tokamax
from jaxresume.tasks.layers.attention import causal_attention, require_usable
from jaxresume.tools.plan import targets
from jaxresume.training import axes, flops, mesh
from tests.support import compilers
from tests.support.attention import assert_like_the_reference, inputs, with_gradients
from tests.support.configs import mlp_config

full = functools.partial(pytest.param, marks=pytest.mark.full)
compiles = [pytest.mark.full, pytest.mark.process]


@pytest.mark.parametrize(
    ("kernel", "time", "heads", "key_heads", "size", "packed", "dtype"),
    [
        ("blockwise", 301, 4, 2, 8, True, "float32"),
        ("blockwise", 13, 2, 2, 8, False, "bfloat16"),
        ("xla", 13, 4, 2, 8, True, "float32"),
        full("splash", 601, 4, 2, 8, True, "float32"),
        full("blockwise", 1, 1, 1, 4, True, "float32"),
        full("blockwise", 512, 3, 1, 16, False, "float32"),
        full("blockwise", 257, 6, 2, 24, True, "bfloat16"),
        full("blockwise", 300, 2, 1, 16, True, "float16"),
        full("splash", 1, 1, 1, 4, False, "float32"),
        full("splash", 1024, 2, 2, 128, False, "float32"),
        full("splash", 200, 3, 1, 160, True, "bfloat16"),
        full("splash", 130, 2, 1, 64, True, "float16"),
    ],
)
def test_values_and_gradients_are_the_references(
    kernel, time, heads, key_heads, size, packed, dtype
):
    assert_like_the_reference(kernel, inputs(time, heads, key_heads, size, dtype, packed))


def test_large_scores_do_not_overflow():
    query, *others = inputs(301, 4, 2, 8)
    found = with_gradients("blockwise")(1e4 * query, *others)
    assert all(np.isfinite(x).all() for x in found)


@pytest.mark.parametrize(
    ("kernel", "key_heads"), [("blockwise", 2), full("blockwise", 1), full("splash", 2)]
)
def test_a_mesh_divides_the_batch_and_the_heads(kernel, key_heads):
    with axes.on(mesh.build(MeshConfig(data=2, tensor=2), jax.devices())):
        found = assert_like_the_reference(kernel, inputs(140, 4, key_heads, 8))
    assert found[0].addressable_shards[0].data.shape == (1, 140, 4 // key_heads, 8)


@pytest.mark.parametrize(("kernel", "least", "most"), [("auto", 1, 4), full("xla", 12, 17)])
def test_memory_grows_with_the_length_and_not_its_square(kernel, least, most):
    def memory(time):
        compiled = with_gradients(kernel).lower(*inputs(time, 4, 2, 8)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert least < memory(8192) / memory(2048) <= most


def test_blocks_above_the_diagonal_are_skipped_and_nothing_is_scattered():
    traced = with_gradients("blockwise").trace(*inputs(512, 4, 2, 8))
    # Two products forward and five backward, in 10 of the 16 blocks.
    assert flops.count(traced.jaxpr.jaxpr) == 7 * (2 * 2 * 4 * 512**2 * 8) * 10 // 16
    assert "scatter" not in traced.lower().as_text()


def test_kernels_for_a_gpu_give_way_in_the_trained_model():
    arrays = inputs(13, 4, 2, 8)[:4]
    for kernel, instead in (("cudnn", "xla"), ("tokamax", "blockwise")):
        one, other = (functools.partial(causal_attention, kernel=k) for k in (kernel, instead))
        assert str(jax.make_jaxpr(one)(*arrays)) == str(jax.make_jaxpr(other)(*arrays))


@pytest.mark.parametrize("kernel", ["cudnn", "tokamax"])
def test_a_run_that_cannot_use_its_kernel_is_refused(tmp_path, kernel):
    config = load(mlp_config(tmp_path), ["train={epochs: 1, precision: bfloat16}"])
    with pytest.raises(jr.Refused, match=f"task.attention={kernel} needs an NVIDIA GPU"):
        require_usable(kernel, config)


def test_where_segments_begin():
    segments = jnp.array([[1, 1, 2, 3, 3, 0, 0], [0] * 7])
    assert attention_tokamax.segment_starts(segments).tolist() == [[0, 0, 2, 3, 3, 5, 5], [0] * 7]


def test_inputs_that_do_not_fit_are_refused():
    query, key, value, segments, _ = inputs(13, 4, 3, 8)
    with pytest.raises(jr.Refused, match=r"divide the query's heads.*float32\[2, 13, 3, 8\]"):
        causal_attention(query, key, value)
    with pytest.raises(jr.Refused, match=r"segments of \(2, 13\), and got \(2, 12\)"):
        causal_attention(key, key, value, segments[:, 1:])
    with pytest.raises(jr.Refused, match="Did you mean splash"):
        causal_attention(key, key, value, kernel="flash")


class TestWithTheRealCompilers:
    pytestmark = compiles

    @pytest.fixture
    def compile_for(self, processes, loopback_only, tmp_path):
        def run(target, kernel, cases, **variables):
            compilers.require(target, kernel)
            env = targets.find(target).environment(str(tmp_path)) | variables
            arguments = (
                "-m",
                "tests.support.compiled_attention",
                target,
                kernel,
                json.dumps(cases),
            )
            process = processes.python(*arguments, env=env, prefix=loopback_only).ends(0)
            return [json.loads(line) for line in process.out.splitlines()]

        return run

    @pytest.mark.parametrize(
        ("target", "kernel", "is_mosaic"),
        [("v5e-1", "auto", True), ("h100-1", "auto", False), ("h100-1", "tokamax", True)],
    )
    def test_memory_is_linear(self, compile_for, target, kernel, is_mosaic):
        # At shorter lengths a TPU keeps most arrays in its on-chip memory, which is not counted.
        short, long = compile_for(
            target, kernel, [[n, 8, 2, 64, "bfloat16"] for n in (16384, 65536)]
        )
        print(short, long)
        assert long["is_mosaic"] == is_mosaic
        assert long["bytes"] < 6 * short["bytes"]  # The square would be 16 times as much.

    def test_splash_takes_any_length_and_head_size(self, compile_for):
        cases = [[100, 4, 2, 16, "float32"], [1100, 3, 1, 160, "float16"]]
        assert [case["is_mosaic"] for case in compile_for("v5e-1", "auto", cases)] == [True, True]

    def test_precise_products_compile_for_a_tpu(self, compile_for):
        cases = [[256, 4, 2, 64, "bfloat16"]]
        (found,) = compile_for("v5e-1", "auto", cases, JAX_DEFAULT_MATMUL_PRECISION="highest")
        assert not found["is_mosaic"]
