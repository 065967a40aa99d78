"""LoRA's adapters in a tree of weights. `checkpoint.lora` says how they are named."""

import jax

from jaxresume.checkpoint.leaves import Tree, map_named
from jaxresume.checkpoint.lora import adapter_names, adapters_among, merged_weight
from jaxresume.training import subtrees

__all__ = ["adapter_names", "adapters_among", "join", "merged", "merged_weight", "split"]


def split(params: Tree) -> tuple[Tree, Tree]:
    """The base model's weights, and the adapters. Each weight keeps its name."""
    adapters = {x for pair in adapters_among(subtrees.by_name(params)).values() for x in pair}
    base = subtrees.select(params, lambda name: name not in adapters)
    return base, subtrees.select(params, adapters.__contains__)


def join(base: Tree, adapters: Tree) -> Tree:
    """The reverse of `split`."""
    return subtrees.overlay(base, adapters)


def merged(params: Tree, scale: float) -> Tree:
    """The base model's weights, with every adapter added to its weight."""
    values = subtrees.by_name(params)
    adapters = adapters_among(values)

    def with_adapter(name: str, weight: jax.Array) -> jax.Array:
        if name not in adapters:
            return weight
        a, b = adapters[name]
        return merged_weight(weight, values[a], values[b], scale)

    return map_named(with_adapter, split(params)[0])
