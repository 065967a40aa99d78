"""What `train.lora` and `train.freeze` mean for a model: its adapters, and its frozen weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import jax

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import LoraConfig
from jaxresume.errors import Refused
from jaxresume.training import lora, patterns, subtrees
from jaxresume.training.adapters import Matrix
from jaxresume.training.patterns import Spellings


@dataclass(frozen=True)
class Tuning:
    """Weights go by their names in `params`. By default all are trained, with no adapters."""

    frozen: frozenset[str] = frozenset()
    targets: Mapping[str, Matrix] = field(default_factory=dict)  # the weights with adapters
    rank: int = 0
    scale: float = 0.0  # alpha / rank

    def trained(self, params: Tree) -> Tree:
        """The part of `params` that gets gradients."""
        if not self.frozen:
            return params
        return subtrees.select(params, lambda name: name not in self.frozen)

    def with_new_adapters(self, base: Tree, key: jax.Array) -> Tree:
        for target in self.targets.values():
            base = lora.join(base, target.initial_adapter(self.rank, key))
        return base


def choose(
    weights: Mapping[str, Matrix | None],
    other_names: Spellings,
    stacked: Collection[str],
    config: LoraConfig | None,
    freeze: Sequence[str],
) -> Tuning:
    """`weights` has every weight of the base model, and None for those that take no adapter."""
    targets: dict[str, Matrix] = {}
    names, frozen = dict(other_names), set[str]()
    if config:
        whole = _find_all("train.lora.also_train", config.also_train, other_names, stacked)
        targets = _targets(config, weights, other_names, stacked, whole)
        frozen = {*weights} - whole
        names = with_adapters(other_names, targets)
        stacked = [*stacked, *(x for y in targets if y in stacked for x in lora.adapter_names(y))]
    frozen |= _find_all("train.freeze", freeze, names, stacked)
    if freeze and frozen.issuperset(names):
        with_lora = " train.lora freezes the base model already." if config else ""
        raise Refused(
            f"train.freeze {list(freeze)} leaves nothing to train.{with_lora} Remove a pattern, "
            "or make it narrower."
        )
    if config is None:
        return Tuning(frozenset(frozen))
    return Tuning(frozenset(frozen), targets, config.rank, config.alpha / config.rank)


def with_adapters(other_names: Spellings, targets: Collection[str]) -> dict[str, Collection[str]]:
    """`other_names`, and those of the adapters that `targets` get."""
    names = dict(other_names)
    for target in targets:
        pairs = map(lora.adapter_names, (target, *other_names[target]))
        names |= {name: others for name, *others in zip(*pairs, strict=True)}
    return names


def _find_all(
    key: str, given: Sequence[str], names: Spellings, stacked: Collection[str]
) -> set[str]:
    return {name for pattern in given for name in patterns.find(key, pattern, names, stacked)}


def _targets(
    config: LoraConfig,
    weights: Mapping[str, Matrix | None],
    other_names: Spellings,
    stacked: Collection[str],
    whole: Collection[str],
) -> dict[str, Matrix]:
    """The weights that get an adapter. Those in `whole` are trained themselves, and get none."""
    able = {name: x for name, x in weights.items() if x and name not in whole}
    if config.targets is None:
        targets = {name: matrix for name, matrix in able.items() if matrix.is_projection}
        if not targets:
            choice = f"Its other matrices: {patterns.listed([*able])}." if able else "It has none."
            raise Refused(
                "train.lora: by default the weights named kernel get adapters, and this model has "
                "none outside its lm_head and train.lora.also_train. Name matrices in "
                f"train.lora.targets. {choice}"
            )
    else:
        targets = {}
        for pattern in config.targets:
            found = patterns.find("train.lora.targets", pattern, other_names, stacked)
            if not able.keys() & found:
                raise Refused(_takes_no_adapter(pattern, found, weights))
            targets |= {name: able[name] for name in found if name in able}
    if taken := [x for name in targets for x in lora.adapter_names(name) if x in weights]:
        raise Refused(
            f"train.lora: the model has a weight named {taken[0]} already. To train adapters of "
            "its own, leave train.lora out, and name the other weights in train.freeze."
        )
    return targets


def _takes_no_adapter(pattern: str, found: list[str], weights: Mapping[str, Matrix | None]) -> str:
    what = f"train.lora.targets: {pattern!r} matches only {patterns.listed(found)}"
    if any(weights[name] for name in found):
        return f"{what}, which train.lora.also_train trains whole. List it under only one key."
    return (
        f"{what}, which cannot take an adapter. That needs a matrix of floats with a name of its "
        "own: not a bias, a norm's scale or an item of a list. To train these weights whole, move "
        "the pattern to train.lora.also_train."
    )
