"""`optimizer.groups`: which optimizer updates which weights, and all of them as one optimizer."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import optax
from flax import nnx

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import GroupConfig, OptimizerConfig
from jaxresume.errors import Refused
from jaxresume.training import muon, optimizer, patterns, shared, subtrees, tuning
from jaxresume.training.model import ModelDef
from jaxresume.training.optimizer import Optimizer, Schedule
from jaxresume.training.patterns import Spellings

# These labels are part of the names of a checkpoint's leaves, so they must not change.
_REST, _GROUP = "rest", "group_{}"


@dataclass(frozen=True)
class Group:
    section: str  # where its keys are in the config
    config: OptimizerConfig  # with what it inherits
    names: list[str]  # of its weights


@dataclass(frozen=True)
class Groups:
    main: OptimizerConfig
    groups: Mapping[str, Group]  # by their place in the state; empty if one optimizer has all
    layer_axes: Mapping[str, int]
    matrices: muon.Matrices  # empty without Muon

    def optimizer(self, rate: Schedule, trial: bool) -> Optimizer:
        """`rate` is the main optimizer's. A group's has the same shape, with its own peak."""

        def build(config: OptimizerConfig, section: str) -> Optimizer:
            is_same = config.learning_rate == self.main.learning_rate
            own = rate if is_same else optimizer.with_peak(rate, config.learning_rate)
            return optimizer.build(
                config, own, None, trial, self.layer_axes, self.matrices, section
            )

        # Built even if the groups take every weight, so that errors name the main optimizer's keys.
        main = build(self.main, "optimizer")
        if not self.main.groups:
            return main
        parts = {
            label: main if label == _REST else build(group.config, group.section)
            for label, group in self.groups.items()
        }
        return _joined(parts, {label: {*group.names} for label, group in self.groups.items()})

    def summary(self) -> Iterator[str]:
        """For the log: what each group got, and what Muon leaves to Adam."""
        for label, group in self.groups.items():
            config, names = group.config, group.names
            if self.main.groups:
                given = {"learning_rate": config.learning_rate, **(config.model_extra or {})}
                given |= {"decay_only_matrices": True} if config.decay_only_matrices else {}
                keys = ", ".join(f"{key}={json.dumps(x)}" for key, x in given.items())
                who = "the weights in no group get" if label == _REST else f"{group.section} gets"
                yield f"{who} {config.name} with {keys}: {patterns.listed(names)}"
            if muon.is_used(config):
                others = [name for name in names if not self.matrices.get(name, True)]
                # The embeddings and the output layer are what a reader wants to check.
                others.sort(key=lambda name: name.endswith(("bias", "scale")))
                yield (
                    f"muon updates {len(names) - len(others)} of {len(names)} weights"
                    + (f", and Adam the others: {patterns.listed(others)}" if others else "")
                )


def divide(config: OptimizerConfig, model_def: ModelDef) -> Groups:
    """Assign each trained weight to the first group that matches it."""
    if not (config.groups or muon.is_used(config)):
        return Groups(config, {}, model_def.layer_axes, {})
    names = tuning.with_adapters(model_def.look_at(_spellings), model_def.tuning.targets)
    left = [name for name in names if name not in model_def.tuning.frozen]
    groups = {}
    for number, group in enumerate(config.groups):
        section, own = f"optimizer.groups.{number}", set[str]()
        for pattern in group.match:
            own |= _find(f"{section}.match", pattern, names, left, model_def)
        taken = [name for name in left if name in own]
        groups[_GROUP.format(number)] = Group(section, _inherited(group, config), taken)
        left = [name for name in left if name not in own]
    if left:
        groups[_REST] = Group("optimizer", config, left)
    has_muon = any(muon.is_used(group.config) for group in groups.values())
    matrices = muon.hidden_matrices(model_def) if has_muon else {}
    for number, group in enumerate(config.groups):
        _require_decay_to_apply(group, groups[_GROUP.format(number)], matrices)
    return Groups(config, groups, model_def.layer_axes, matrices)


def check_keys(config: OptimizerConfig) -> None:
    """Check the keys of the optimizer and of its groups, as far as that needs no model."""
    sections = {f"optimizer.groups.{number}": x for number, x in enumerate(config.groups)}
    groups = {name: Group(name, _inherited(x, config), []) for name, x in sections.items()}
    Groups(config, groups, {}, {}).optimizer(optimizer.schedule(config, 1), trial=True)


def _require_decay_to_apply(given: GroupConfig, group: Group, matrices: muon.Matrices) -> None:
    """Refuse a `weight_decay` in a Muon group whose weights all go to Adam, which ignores it."""
    if not muon.is_used(group.config) or any(map(matrices.get, group.names)):
        return
    of_adam = (group.config.model_extra or {}).get("adam_weight_decay", 0)
    if (given.model_extra or {}).get("weight_decay", of_adam) != of_adam:
        raise Refused(
            f"{group.section}.weight_decay has no effect, because muon leaves all weights of this "
            "group to Adam. Write adam_weight_decay, or give the group name: adamw."
        )


def _spellings(model: nnx.Module) -> Spellings:
    weights = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return shared.other_names(model, (path for path, _ in weights))


def _find(
    key: str, pattern: str, names: Spellings, left: list[str], model_def: ModelDef
) -> set[str]:
    """The weights among `left` that the pattern matches. It is refused if there are none."""
    found = patterns.find(key, pattern, names, model_def.layer_axes)
    if own := {*found} & {*left}:
        return own
    if trained := [name for name in found if name not in model_def.tuning.frozen]:
        raise Refused(
            f"{key}: earlier groups have taken all that {pattern!r} matches: "
            f"{patterns.listed(trained)}. A weight belongs to the first group that matches it, so "
            "put the narrower pattern first."
        )
    raise Refused(
        f"{key}: {pattern!r} matches only weights that train.freeze or train.lora freezes: "
        f"{patterns.listed(found)}. Remove the pattern, or train those weights."
    )


def _inherited(group: GroupConfig, main: OptimizerConfig) -> OptimizerConfig:
    values = main.model_dump(exclude={"groups"})
    if not optimizer.inherits(group, main):
        of_the_main = {*(main.model_extra or {}), "decay_only_matrices"}
        values = {key: x for key, x in values.items() if key not in of_the_main}
    if group.learning_rate is not None:
        values.pop("adam_learning_rate", None)  # Muon's Adam would not get the group's rate.
    given = group.model_dump(exclude={"match"}, exclude_none=True) | (group.model_extra or {})
    return OptimizerConfig.model_validate(values | given)


def _joined(parts: Mapping[str, Optimizer], names: Mapping[str, set[str]]) -> Optimizer:
    """One optimizer that applies each of `parts` to the weights in its `names`."""
    # Unlike `optax.partition`, this gives each optimizer plain dicts of only its own weights.

    def own(label: str, weights: Tree) -> Tree:
        return subtrees.select(weights, names[label].__contains__)

    def init(params: Tree) -> Tree:
        return {label: part.init(own(label, params)) for label, part in parts.items()}

    def update(gradients: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        changes, new_state = subtrees.without_weights(gradients), {}
        for label, part in parts.items():
            made, new_state[label] = part.update(
                own(label, gradients), state[label], own(label, params)
            )
            changes = subtrees.overlay(changes, made)
        return changes, new_state

    return optax.GradientTransformation(init, update)
