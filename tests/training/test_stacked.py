"""An optimizer gives stacked layers the updates that it gives the same layers apart."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxresume.config.schema import OptimizerConfig
from jaxresume.errors import Refused
from jaxresume.training import optimizer

SHAPES = {"kernel": (2, 6, 4), "scale": (2, 4), "other": (4, 3, 5), "table": (5, 4)}
LAYER_AXES = {"kernel": 0, "scale": 0, "other": 1}
OPTIONS = {
    "adafactor": {"min_dim_size_to_factor": 2, "weight_decay_rate": 0.1},
    "adamw": {"weight_decay": 0.5, "decay_only_matrices": True},
    "galore": {"rank": 2},
    "lamb": {"weight_decay": 0.5, "decay_only_matrices": True},
    "noisy_sgd": {"eta": 0, "key": 0},
}
QUICK = ("lamb",)
ALL = {
    name
    for module in (optax, optax.contrib)
    for name, value in vars(module).items()
    if inspect.isfunction(value) and "learning_rate" in inspect.signature(value).parameters
} - optimizer._UNFIT


def apart(tree):
    return {
        name: list(jnp.unstack(x, axis=LAYER_AXES[name])) if name in LAYER_AXES else x
        for name, x in tree.items()
    }


def draw(seed):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(size=x).astype("float32") for name, x in SHAPES.items()}


@pytest.mark.parametrize(("layer_by_layer", "decay"), [(True, 0), (False, -0.5)])
def test_a_stack_of_vectors_is_no_matrix_unless_the_run_began_so(layer_by_layer, decay):
    config = OptimizerConfig(**OPTIONS["adamw"], layer_by_layer=layer_by_layer)
    adamw = optimizer.build(config, lambda _: 1.0, layer_axes=LAYER_AXES)
    params, zeros = ({"scale": np.full((2, 1), x, "float32")} for x in (1, 0))
    changes = jax.jit(lambda: adamw.update(zeros, adamw.init(params), params)[0])()
    assert changes["scale"].tolist() == [[decay], [decay]]


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.full) for x in sorted(ALL)]
)
def test_a_stack_is_updated_as_so_many_layers(name):
    config = OptimizerConfig(name=name, **OPTIONS.get(name, {}))

    def trained(arrange, layer_axes):
        built = optimizer.build(config, lambda _: jnp.float32(0.1), layer_axes=layer_axes)

        def step(carry, gradients):
            params, state = carry
            changes, state = built.update(arrange(gradients), state, params)
            return optax.apply_updates(params, changes), state

        params = arrange(draw(0))
        carry, step = jax.jit(lambda x: (x, built.init(x)))(params), jax.jit(step)
        for seed in (1, 2, 3):
            carry = step(carry, draw(seed))
        return carry[0]

    try:
        expected = trained(apart, {})
    except Refused as refusal:
        pytest.skip(f"a config cannot name it: {refusal}")
    found = apart(trained(lambda tree: tree, LAYER_AXES))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5)
