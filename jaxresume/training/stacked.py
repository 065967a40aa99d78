"""Make an optimizer treat a weight of stacked layers as one weight for each layer."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from jaxresume.checkpoint.leaves import Tree, map_named
from jaxresume.training import subtrees

_SINGLE = "single"


def layer_by_layer(
    optimizer: optax.GradientTransformation, layer_axes: Mapping[str, int]
) -> optax.GradientTransformation:
    """Map `optimizer` over the axis of layers, which `layer_axes` gives for each stacked weight.

    This is right only for an optimizer that updates each weight apart from all others. Its state
    has one part for the weights that are not stacked, and one for each number of layers.
    """

    def groups(weights: Tree) -> dict[str, Tree]:
        """Each group's weights, with the layers on the first axis."""
        labels = {
            name: f"{x.shape[layer_axes[name]]}_layers" if name in layer_axes else _SINGLE
            for name, x in subtrees.by_name(weights).items()
        }
        moved = map_named(lambda name, x: _move(x, layer_axes.get(name, 0), 0), weights)
        return {
            label: subtrees.select(moved, {x for x in labels if labels[x] == label}.__contains__)
            for label in sorted(set(labels.values()))
        }

    def init(params: Tree) -> Tree:
        return {
            label: (optimizer.init if label == _SINGLE else jax.vmap(optimizer.init))(group)
            for label, group in groups(params).items()
        }

    def update(gradients: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        changes: Tree = {}
        new_state, weights = {}, groups(params)
        for label, group in groups(gradients).items():
            apply = optimizer.update if label == _SINGLE else jax.vmap(optimizer.update)
            part, new_state[label] = apply(group, state[label], weights[label])
            changes = subtrees.overlay(changes, part)
        return map_named(lambda name, x: _move(x, 0, layer_axes.get(name, 0)), changes), new_state

    return optax.GradientTransformation(init, update)


def _move(weight: jax.Array, source: int, destination: int) -> jax.Array:
    return weight if source == destination else jnp.moveaxis(weight, source, destination)
