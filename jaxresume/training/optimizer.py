"""Optax optimizers by name, and the learning rate as a function of the updates made."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxresume.checkpoint.leaves import Tree, map_named
from jaxresume.config import arguments
from jaxresume.config.curve import Curve
from jaxresume.config.schema import GroupConfig, OptimizerConfig
from jaxresume.errors import Refused, suggest
from jaxresume.messages import log
from jaxresume.run.resume.drift import flatten
from jaxresume.training import muon, stacked, subtrees

Schedule = Callable[[jax.Array], jax.Array]
Optimizer: TypeAlias = optax.GradientTransformation
OwnOptimizer: TypeAlias = Optimizer | Callable[[Schedule], Optimizer]

# These want the loss or a line search at each update, which a step over batches cannot give.
_UNFIT = {"lbfgs", "polyak_sgd", "momo", "momo_adam", "dpsgd", "scale_by_learning_rate"}
# These use the shape or the norm of each weight, so a stack of layers must not count as one.
_BY_WEIGHT = {"adafactor", "fromage", "galore", "lamb", "lars", "muon", "novograd"}


@dataclass(frozen=True)
class ConfigSchedule:
    """The config's `Schedule`."""

    curve: Curve

    def __call__(self, updates: jax.Array) -> jax.Array:
        rate: jax.Array = self.curve.rate(updates, jnp)
        return rate


def schedule(config: OptimizerConfig, last_step: int) -> ConfigSchedule:
    return ConfigSchedule(Curve.of(flatten(config.model_dump(), "optimizer."), last_step))


def with_peak(rate: Schedule, peak: float) -> Schedule:
    """The config's schedule, scaled to another peak."""
    assert isinstance(rate, ConfigSchedule)
    return ConfigSchedule(rate.curve.with_peak(peak))


def warn_of_a_short_cooldown(config: OptimizerConfig, last_step: int | None) -> None:
    curve = schedule(config, last_step or 1).curve
    start = curve.cooldown_start[0]
    if curve.kind == "wsd" and not curve.taken_over and start > curve.end - curve.cooldown:
        log.warning(
            f"optimizer.warmup_steps {curve.warmup} and optimizer.cooldown_steps {curve.cooldown} "
            f"do not both fit in {curve.end} updates. The cooldown is shortened to "
            f"{max(0, curve.end - start)} updates."
        )


def warn_of_a_rising_decay(config: OptimizerConfig) -> None:
    if config.schedule != "constant" and config.final_learning_rate > config.learning_rate:
        log.warning(
            f"optimizer.final_learning_rate {config.final_learning_rate:g} is above "
            f"optimizer.learning_rate {config.learning_rate:g}, so the {config.schedule} schedule "
            "raises the rate instead of lowering it. Set a lower final_learning_rate."
        )


def build(
    config: OptimizerConfig,
    rate: Schedule,
    own: OwnOptimizer | None = None,
    trial: bool = True,
    layer_axes: Mapping[str, int] | None = None,
    matrices: muon.Matrices | None = None,
    section: str = "optimizer",
) -> Optimizer:
    """One optimizer, without the config's groups. `own` is the task's optimizer, if it has one.

    `layer_axes` gives, for each weight that is a stack of layers, the axis that they lie along.
    `matrices` is for Muon, and `section` is where messages say that the keys are.
    """
    if own is not None:
        return own if hasattr(own, "update") else own(rate)
    make = _by_name(config.name, section)
    options = arguments.bind(
        make,
        config.model_extra or {},
        section,
        supplied=["learning_rate"],
        other_keys=(OptimizerConfig if section == "optimizer" else GroupConfig).model_fields,
    )
    layer_axes = layer_axes or {}
    is_mapped = bool(layer_axes) and config.layer_by_layer and config.name.lower() in _BY_WEIGHT
    stacks = {} if is_mapped else layer_axes

    def is_matrix(name: str, weight: jax.Array) -> bool:
        return weight.ndim - (config.layer_by_layer and name in stacks) >= 2

    if config.decay_only_matrices:
        parameters = inspect.signature(make).parameters
        mask = next((name for name in ("weight_decay_mask", "mask") if name in parameters), None)
        if mask is None:
            raise Refused(f"{section}.decay_only_matrices: {config.name} has no weight decay mask.")
        options[mask] = lambda params: map_named(is_matrix, params)
    if muon.is_used(config):
        options |= muon.options(options, matrices or {}, stacks, section)
        if (peak := muon.adam_peak(options, section)) is not None:
            options["adam_learning_rate"] = with_peak(rate, peak)
    try:
        built = make(learning_rate=rate, **options)
        # Optax checks nothing until the first update, by when the run would have begun.
        if trial:
            matrix = jax.ShapeDtypeStruct((2, 2), jnp.float32)
            jax.eval_shape(lambda x: built.update(x, built.init(x), x), [matrix])
    except (TypeError, ValueError) as error:
        given = ", ".join(f"{section}.{key}={x!r}" for key, x in (config.model_extra or {}).items())
        raise Refused(f"{config.name} cannot work with {given or 'a schedule'}: {error}") from error
    if muon.is_used(config) and config.decay_only_matrices:
        built = muon.decaying_only(is_matrix, built)
    return stacked.layer_by_layer(built, layer_axes) if is_mapped else built


def with_every_layer(own: Optimizer, layers: Tree) -> Optimizer:
    """Show a task's optimizer an empty dict for each of the `layers` that is wholly frozen.

    Then labels such as `{"body": ..., "head": ...}` still fit the weights that it is given.
    """

    def init(trained: Tree) -> Tree:
        try:
            return own.init(subtrees.overlay(layers, trained))
        except (KeyError, ValueError) as error:
            error.add_note(
                "With train.lora or train.freeze, the task's optimizer gets only the weights that "
                "are trained. Give its masks and labels as functions of those weights."
            )
            raise

    def update(gradients: Tree, state: Tree, trained: Tree) -> tuple[Tree, Tree]:
        changes, state = own.update(
            subtrees.overlay(layers, gradients), state, subtrees.overlay(layers, trained)
        )
        return subtrees.select(changes, lambda name: True), state

    return optax.GradientTransformation(init, update)


def defaults(config: OptimizerConfig) -> dict[str, object]:
    """Optax's default arguments for the optimizer and for its groups."""
    # They count as settings, because a release of Optax that changes one would change the run.
    of_groups = {}
    for number, group in enumerate(config.groups):
        if group.name and not inherits(group, config):
            own = arguments.defaults(_by_name(group.name, f"optimizer.groups.{number}"))
            of_groups[number] = {key: x for key, x in own.items() if key not in group.model_dump()}
    return {**arguments.defaults(_by_name(config.name)), "groups": of_groups}


def inherits(group: GroupConfig, config: OptimizerConfig) -> bool:
    """Whether a group inherits the main optimizer's arguments: only if it has the same name."""
    return (group.name or config.name).lower() == config.name.lower()


def _by_name(name: str, section: str = "optimizer") -> Callable[..., Optimizer]:
    known: dict[str, Callable[..., Optimizer]] = {
        key: value
        for module in (optax.contrib, optax)
        for key, value in vars(module).items()
        if inspect.isfunction(value)
        and key not in _UNFIT
        and "learning_rate" in inspect.signature(value).parameters
    }
    if name.lower() not in known:
        raise Refused(f"Unknown {section}.name {name!r}. {suggest(name.lower(), known)}")
    return known[name.lower()]
