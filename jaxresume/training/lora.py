"""LoRA's adapters in a tree of weights. `checkpoint.lora` says how they are named."""

from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.lora import adapter_names, adapters_among, merged_weight
from jaxresume.training import subtrees

__all__ = ["adapter_names", "adapters_among", "join", "merged_weight", "split"]


def split(params: Tree) -> tuple[Tree, Tree]:
    """The base model's weights, and the adapters. Each weight keeps its name."""
    adapters = {x for pair in adapters_among(subtrees.by_name(params)).values() for x in pair}
    base = subtrees.select(params, lambda name: name not in adapters)
    return base, subtrees.select(params, adapters.__contains__)


def join(base: Tree, adapters: Tree) -> Tree:
    """The reverse of `split`."""
    return subtrees.overlay(base, adapters)
