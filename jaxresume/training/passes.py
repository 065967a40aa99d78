"""Forward passes over microbatches, as sums, so that any split of a batch adds up to the same."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxresume.checkpoint.leaves import Tree
from jaxresume.data.stream import MASK
from jaxresume.errors import Refused
from jaxresume.run.loader import Batch
from jaxresume.training.model import ModelDef
from jaxresume.training.task import Loss, Task

_RESERVED = ("loss", "loss_weight", "skipped", "learning_rate", "gradient_norm", "loss_scale")


class Sum(NamedTuple):
    total: jax.Array
    weight: jax.Array

    def mean(self) -> jax.Array:
        return self.total / jnp.where(self.weight == 0, 1, self.weight)


Sums = dict[str, Sum]


@dataclass(frozen=True)
class Forward:
    task: Task
    model_def: ModelDef

    def __call__(
        self, params: Tree, model_state: Tree, batch: Batch, key: jax.Array, *, training: bool
    ) -> tuple[Sums, Tree, int]:
        """The sums of the loss and the metrics, the model's new state, and the count of values."""
        own_key, given_key = jax.random.split(key)
        model = self.model_def.assemble(params, model_state, own_key, training=training)
        loss = self.task.loss(model, dict(batch), nnx.Rngs(given_key))
        if not isinstance(loss, Loss):
            raise Refused(
                f"The task's loss returned a {type(loss).__name__}. Return jr.Loss(values), with "
                "one value for each example or token."
            )
        new_state = self.model_def.state_of(model, model_state)
        return _sums(loss, batch[MASK]), new_state, loss.values.size


def _sums(loss: Loss, mask: jax.Array) -> Sums:
    values = jnp.asarray(loss.values)
    weights = _spread(mask, values, "The task's loss")
    if loss.weights is not None:
        weights *= _spread(jnp.asarray(loss.weights), values, "The task's loss")
    sums = {"loss": _weighted(values, weights)}
    for name, metric in (loss.metrics or {}).items():
        if name in _RESERVED:
            raise Refused(f"The trainer records {name!r} itself. Give the metric another name.")
        metric = jnp.asarray(metric)
        metric = jnp.broadcast_to(metric, mask.shape) if metric.ndim == 0 else metric
        own = weights if metric.shape == values.shape else _spread(mask, metric, f"Metric {name}")
        sums[name] = _weighted(metric, own)
    return sums


def _spread(weights: jax.Array, values: jax.Array, what: str) -> jax.Array:
    """Weights match the leading axes. NumPy's rule, from the end, would match the wrong ones."""
    leading = values.shape[: weights.ndim]
    pairs = zip(weights.shape[1:], leading[1:], strict=False)
    if (
        len(leading) < weights.ndim
        or leading[:1] != weights.shape[:1]
        or any(size not in (1, other) for size, other in pairs)
    ):
        raise Refused(
            f"{what} has the shape {values.shape}, which does not begin with that of its weights "
            f"or mask, {weights.shape}. Give one value for each example or token, not their mean."
        )
    column = weights.astype(jnp.float32).reshape(
        weights.shape + (1,) * (values.ndim - weights.ndim)
    )
    return jnp.broadcast_to(column, values.shape)


def _weighted(values: jax.Array, weights: jax.Array) -> Sum:
    counted = jnp.where(weights == 0, 0, values.astype(jnp.float32))  # 0 times NaN is NaN
    return Sum(jnp.sum(counted * weights), jnp.sum(weights))
