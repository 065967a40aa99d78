"""The loss in pieces and the embedding, beside the plain formulas."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxresume.config.schema import MeshConfig
from jaxresume.tasks.layers.cross_entropy import cross_entropy
from jaxresume.tasks.layers.embedding import embed
from jaxresume.training import axes, mesh
from jaxresume.training.flops import count

MESHES = [MeshConfig(data=1, fsdp=2, tensor=2), MeshConfig(data=1, fsdp=1, tensor=4)]


def inputs(vocabulary, batch=2, length=7, width=8):
    rng = np.random.default_rng(0)
    targets = rng.integers(0, vocabulary, (batch, length), "int32")
    targets[0, :2] = 0, vocabulary - 1
    features, table = rng.normal(size=(batch, length, width)), rng.normal(size=(vocabulary, width))
    return features.astype("float32"), table.astype("float32"), targets


def plain(features, table, targets):
    logits = (features @ table.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets), logits.argmax(-1)


def with_gradients(loss, of=(0, 1)):
    def total(features, table, targets):
        values, likeliest = loss(features, table, targets)
        uneven = jnp.arange(values.size).reshape(values.shape) % 3
        return (values * uneven).sum(), (values, likeliest)

    return jax.grad(total, of, has_aux=True)


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float64(a), np.float64(b), atol=tolerance, rtol=tolerance)


def on(config, function):
    return jax.jit(axes.on(mesh.build(config, jax.devices()))(function))


@pytest.mark.parametrize(
    ("vocabulary", "config"),
    [(5, None), (1024, None), (1301, None), (2600, MESHES[0]), (1301, MESHES[1])],
)
def test_it_gives_the_plain_loss_and_gradients(vocabulary, config):
    given, pieces = inputs(vocabulary), with_gradients(cross_entropy)
    found = (on(config, pieces) if config else jax.jit(pieces))(*given)
    assert_close(found, jax.jit(with_gradients(plain))(*given))


def test_in_16_bits_it_rounds_the_logits_as_the_plain_loss_does():
    features, table, targets = inputs(1301)
    given = (features.astype(jnp.bfloat16), table.astype(jnp.bfloat16), targets)
    found, expected = (jax.jit(with_gradients(loss))(*given) for loss in (cross_entropy, plain))
    assert_close(found, expected, 0.05)


def test_of_equal_logits_the_first_is_the_likeliest_and_large_ones_do_not_overflow():
    table = np.zeros((2600, 1), "float32")
    table[[700, 701, 1200, 2000]] = 1e4
    given = (np.ones((2, 1, 1), "float32"), table, np.array([[2000], [0]]))
    values, likeliest = on(MESHES[0], cross_entropy)(*given)
    assert likeliest.tolist() == [[700], [700]]
    np.testing.assert_allclose(values, np.log(4) + np.array([[0], [1e4]]), atol=2e-3)


def compiled(loss, length, vocabulary, of=(0, 1)):
    shapes = jax.eval_shape(lambda: inputs(vocabulary, 2, length))
    return jax.jit(with_gradients(loss, of)).lower(*shapes).compile()


def test_it_has_no_scatter_and_its_memory_does_not_grow_with_tokens_times_vocabulary():
    def temporary(program):
        return program.memory_analysis().temp_size_in_bytes

    whole = compiled(plain, 512, 32768)
    small, large = (compiled(cross_entropy, 512, size) for size in (4096, 32768))
    assert re.search(r"\bscatter\(", whole.as_text())
    assert not re.search(r"\bscatter\(", large.as_text())
    assert temporary(large) < 1.2 * temporary(small) < temporary(whole) / 10


def test_a_frozen_table_gets_no_gradient():
    both, frozen = (compiled(cross_entropy, 8, 2048, of) for of in ((0, 1), 0))
    assert "dynamic-update-slice" in both.as_text()
    assert "dynamic-update-slice" not in frozen.as_text()
    assert frozen.cost_analysis()["flops"] < 0.9 * both.cost_analysis()["flops"]


def test_the_logits_are_computed_twice_and_no_more():
    jaxpr = jax.make_jaxpr(with_gradients(cross_entropy))(*inputs(1301)).jaxpr
    assert count(jaxpr) == 4 * (2 * 14 * 8 * 1301)


@pytest.mark.parametrize("config", [None, MESHES[0]])
def test_the_embedding_gives_the_plain_rows_and_gradient(config):
    gradient, table, tokens = inputs(6, length=19)

    def both(take):
        rows, backward = jax.vjp(lambda table: take(table, tokens), table)
        return rows, backward(gradient)

    found = (on(config, lambda: both(embed)) if config else jax.jit(lambda: both(embed)))()
    assert_close(found, jax.jit(lambda: both(lambda table, tokens: table[tokens]))())


def test_a_frequent_tokens_gradient_is_not_lost_in_16_bits():
    def total(table):
        return embed(table, jnp.ones((1, 1024), int)).astype(jnp.float32).sum()

    gradient = jax.jit(jax.grad(total))(jnp.zeros((3, 1), jnp.bfloat16))
    assert gradient.ravel().tolist() == [0, 1024, 0]


def test_a_token_with_no_row_is_not_taken_for_another():
    rows = jax.jit(embed)(jnp.ones((3, 1)), jnp.array([[-1, 2, 3]]))
    assert np.isnan(rows).ravel().tolist() == [True, False, True]
