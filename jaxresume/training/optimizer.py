"""Optax optimizers by name, and the learning rate as a function of the updates made."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxresume.config import arguments
from jaxresume.config.schema import OptimizerConfig
from jaxresume.errors import Refused, suggest

Schedule = Callable[[jax.Array], jax.Array]
Optimizer: TypeAlias = optax.GradientTransformation
OwnOptimizer: TypeAlias = Optimizer | Callable[[Schedule], Optimizer]

# These want the loss or a line search at each update, which a step over batches cannot give.
_UNFIT = {"lbfgs", "polyak_sgd", "momo", "momo_adam", "dpsgd", "scale_by_learning_rate"}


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
    config: OptimizerConfig, rate: Schedule, own: OwnOptimizer | None = None, trial: bool = True
) -> Optimizer:
    """`own` is the task's optimizer, if it has one."""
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
    if config.decay_only_matrices:
        parameters = inspect.signature(make).parameters
        mask = next((name for name in ("weight_decay_mask", "mask") if name in parameters), None)
        if mask is None:
            raise Refused(f"optimizer.decay_only_matrices: {config.name} has no weight decay mask.")
        options[mask] = lambda params: jax.tree.map(lambda weight: weight.ndim >= 2, params)
    try:
        built = make(learning_rate=rate, **options)
        # Optax checks nothing until the first update, by when the run would have begun.
        if trial:
            jax.eval_shape(lambda x: built.update(x, built.init(x), x), [jnp.ones((2, 2))])
    except (TypeError, ValueError) as error:
        given = ", ".join(f"optimizer.{key}={x!r}" for key, x in (config.model_extra or {}).items())
        raise Refused(f"{config.name} cannot work with {given or 'a schedule'}: {error}") from error
    return built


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
