"""Parts of a model's weights, as nested dicts in which each weight keeps its name."""

from collections.abc import Callable

from jaxresume.checkpoint.leaves import Tree


def by_name(weights: Tree, prefix: str = "") -> dict[str, Tree]:
    """Each weight under a name such as `blocks/0/qkv/kernel`."""
    found: dict[str, Tree] = {}
    for key, value in weights.items():
        name = f"{prefix}{key}"
        found |= by_name(value, f"{name}/") if isinstance(value, dict) else {name: value}
    return found


def select(weights: Tree, wanted: Callable[[str], bool], prefix: str = "") -> Tree:
    """The weights whose names are wanted. A dict that has none of them is left out."""
    kept: Tree = {}
    for key, value in weights.items():
        name = f"{prefix}{key}"
        if not isinstance(value, dict):
            kept |= {key: value} if wanted(name) else {}
        elif inner := select(value, wanted, f"{name}/"):
            kept[key] = inner
    return kept


def overlay(weights: Tree, others: Tree) -> Tree:
    """The weights of both. Where both have a name, that of `others` wins."""
    if not (isinstance(weights, dict) and isinstance(others, dict)):
        return others
    return weights | {key: overlay(weights.get(key), value) for key, value in others.items()}


def without_weights(weights: Tree) -> Tree:
    """The nested dicts alone."""
    return {key: without_weights(x) for key, x in weights.items() if isinstance(x, dict)}
