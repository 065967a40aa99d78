"""Optax optimizers by name, and the learning rate as a function of the updates made."""

import inspect
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxresume.checkpoint.leaves import Tree, map_named
from jaxresume.config import arguments
from jaxresume.config.schema import OptimizerConfig
from jaxresume.errors import Refused, suggest
from jaxresume.training import stacked, subtrees

Schedule = Callable[[jax.Array], jax.Array]
Optimizer: TypeAlias = optax.GradientTransformation
OwnOptimizer: TypeAlias = Optimizer | Callable[[Schedule], Optimizer]

# These want the loss or a line search at each update, which a step over batches cannot give.
_UNFIT = {"lbfgs", "polyak_sgd", "momo", "momo_adam", "dpsgd", "scale_by_learning_rate"}
# These go by the shape or the norm of each weight, so a stack of layers must not count as one.
_BY_WEIGHT = {"adafactor", "fromage", "galore", "lamb", "lars", "muon", "novograd"}


def schedule(config: OptimizerConfig, last_step: int) -> Schedule:
    """A linear warm-up whose first update is not wasted on a rate of zero, then the decay."""
    peak, final, warmup = config.learning_rate, config.final_learning_rate, config.warmup_steps
    decay = max(1, (config.decay_steps or last_step) - warmup)

    def rate(updates: jax.Array) -> jax.Array:
        done = jnp.clip((updates - warmup) / decay, 0, 1)
        share = {
            "constant": jnp.ones_like(done),
            "linear": 1 - done,
            "cosine": (1 + jnp.cos(jnp.pi * done)) / 2,
        }[config.schedule]
        rising = peak * (updates + 1) / max(1, warmup)
        return jnp.where(updates < warmup, rising, peak * share + final * (1 - share))

    return rate


def build(
    config: OptimizerConfig,
    rate: Schedule,
    own: OwnOptimizer | None = None,
    trial: bool = True,
    layer_axes: Mapping[str, int] | None = None,
) -> Optimizer:
    """`own` is the task's optimizer, if it has one.

    `layer_axes` gives, for each weight that is a stack of layers, the axis that they lie along.
    """
    if own is not None:
        return own if hasattr(own, "update") else own(rate)
    make = _by_name(config.name)
    options = arguments.bind(
        make,
        config.model_extra or {},
        "optimizer",
        supplied=["learning_rate"],
        other_keys=OptimizerConfig.model_fields,
    )
    layer_axes = layer_axes if layer_axes and config.layer_by_layer else {}
    is_mapped = bool(layer_axes) and config.name.lower() in _BY_WEIGHT
    if config.decay_only_matrices:
        parameters = inspect.signature(make).parameters
        mask = next((name for name in ("weight_decay_mask", "mask") if name in parameters), None)
        if mask is None:
            raise Refused(f"optimizer.decay_only_matrices: {config.name} has no weight decay mask.")
        seen_as_stacks = () if is_mapped else layer_axes
        options[mask] = lambda params: map_named(
            lambda name, weight: weight.ndim - (name in seen_as_stacks) >= 2, params
        )
    try:
        built = make(learning_rate=rate, **options)
        # Optax checks nothing until the first update, by when the run would have begun.
        if trial:
            matrix = jax.ShapeDtypeStruct((2, 2), jnp.float32)
            jax.eval_shape(lambda x: built.update(x, built.init(x), x), [matrix])
    except (TypeError, ValueError) as error:
        given = ", ".join(f"optimizer.{key}={x!r}" for key, x in (config.model_extra or {}).items())
        raise Refused(f"{config.name} cannot work with {given or 'a schedule'}: {error}") from error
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
    """Optax's defaults are settings too: a release that changes one would change the run."""
    return arguments.defaults(_by_name(config.name))


def _by_name(name: str) -> Callable[..., Optimizer]:
    known: dict[str, Callable[..., Optimizer]] = {
        key: value
        for module in (optax.contrib, optax)
        for key, value in vars(module).items()
        if inspect.isfunction(value)
        and key not in _UNFIT
        and "learning_rate" in inspect.signature(value).parameters
    }
    if name.lower() not in known:
        raise Refused(f"Unknown optimizer.name {name!r}. {suggest(name.lower(), known)}")
    return known[name.lower()]
