import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxresume.tasks.gpt import GPT, Shape


def test_gpt2_small_has_its_published_parameter_count():
    model = nnx.eval_shape(lambda: GPT(Shape(50257, 1024, 12, 12, 768, 0.0), nnx.Rngs(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == 124_439_808


def test_a_token_affects_its_own_position_and_later_ones_only():
    model, tokens = GPT(Shape(16, 8, 2, 2, 16, 0.0), nnx.Rngs(0)), jnp.arange(8)[None]
    changed = np.abs(model(tokens) - model(tokens.at[0, 5].set(15))).max(-1)[0] > 0
    assert changed.tolist() == [False] * 5 + [True] * 3
