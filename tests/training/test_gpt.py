import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxresume.tasks.gpt import GPT, Block, Shape, _loss


def test_gpt2_small_has_its_published_parameter_count():
    model = nnx.eval_shape(lambda: GPT(Shape(50257, 1024, 12, 12, 768, 0.0), nnx.Rngs(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == 124_439_808


def test_a_token_affects_its_own_position_and_later_ones_only():
    model, tokens = GPT(Shape(16, 8, 2, 2, 16, 0.0), nnx.Rngs(0)), jnp.arange(8)[None]
    changed = np.abs(model(tokens) - model(tokens.at[0, 5].set(15))).max(-1)[0] > 0
    assert changed.tolist() == [False] * 5 + [True] * 3


def test_packed_documents_give_the_logits_that_each_gives_alone():
    model, tokens = GPT(Shape(16, 8, 2, 2, 16, 0.0), nnx.Rngs(0)), jnp.arange(8)[None]
    segments, positions = jnp.array([[[1, 1, 1, 2, 2, 2, 2, 0]], [[0, 1, 2, 0, 1, 2, 3, 0]]])
    apply = nnx.jit(GPT.__call__)
    packed = apply(model, tokens, segments=segments, positions=positions)
    assert np.allclose(packed[:, 3:7], apply(model, tokens[:, 3:7]), atol=1e-6)
    assert not np.allclose(packed[:, 3:7], apply(model, tokens)[:, 3:7], atol=1e-3)
    batch = {"tokens": tokens, "segments": segments, "positions": positions}
    weights = nnx.jit(lambda model: _loss(model, batch, None).weights)(model)
    assert weights.astype(int).tolist() == [[1, 1, 0, 1, 1, 1, 0]]


def test_one_trace_serves_all_blocks_and_gives_what_they_give_one_by_one(monkeypatch):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    model = GPT(Shape(16, 8, 3, 2, 16, 0.0, loss="pieces"), nnx.Rngs(0))
    traced = nnx.jit(GPT.__call__)(model, jnp.arange(8)[None])
    assert len(calls) == 1
    assert np.allclose(traced, model(jnp.arange(8)[None]), atol=1e-6)
    assert len(calls) == 1 + 3


def test_remat_changes_no_gradient():
    def gradients(remat):
        model = GPT(Shape(16, 8, 2, 2, 16, 0.2, remat=remat), nnx.Rngs(0))
        grad = nnx.grad(lambda m: (m(jnp.arange(8)[None], nnx.Rngs(1)) ** 2).sum())
        assert ("remat" in str(jax.make_jaxpr(grad)(model))) == remat
        return np.concatenate([x.ravel() for x in jax.tree.leaves(nnx.jit(grad)(model))])

    assert np.allclose(gradients(True), gradients(False), atol=1e-5)
