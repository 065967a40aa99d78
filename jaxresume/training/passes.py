"""Forward passes over microbatches, as sums, so that any split of a batch adds up to the same."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused
from jaxresume.run.placing import Batch
from jaxresume.training.microbatches import unwrap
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
        batch, mask = unwrap(batch)
        # The loss gets containers of its own, so that it may take keys out of them.
        loss = self.task.loss(model, jax.tree.map(lambda leaf: leaf, batch), nnx.Rngs(given_key))
        if not isinstance(loss, Loss):
            raise Refused(
                f"The task's loss returned a {type(loss).__name__}. Return jr.Loss(values), with "
                "one value for each example or token."
            )
        new_state = self.model_def.state_of(model, model_state)
        return _sums(loss, mask), new_state, loss.values.size


def _sums(loss: Loss, mask: jax.Array | None) -> Sums:
    values = jnp.asarray(loss.values)
    weights = _spread(_or_all_rows(mask, values), values, "The task's loss")
    if loss.weights is not None:
        weights *= _spread(jnp.asarray(loss.weights), values, "The task's loss")
    sums = {"loss": _weighted(values, weights)}
    for name, metric in (loss.metrics or {}).items():
        if name in _RESERVED:
            raise Refused(f"The trainer records {name!r} itself. Give the metric another name.")
        metric = jnp.asarray(metric)
        metric = jnp.broadcast_to(metric, values.shape[:1]) if metric.ndim == 0 else metric
        rows = _or_all_rows(mask, metric)
        own = weights if metric.shape == values.shape else _spread(rows, metric, f"Metric {name}")
        sums[name] = _weighted(metric, own)
    return sums


def _or_all_rows(mask: jax.Array | None, values: jax.Array) -> jax.Array:
    """The mask, or else ones. With no mask, `values` may have any rows, such as a graph's nodes."""
    if mask is not None:
        return mask
    if values.ndim == 0:
        raise Refused(
            "The task's loss is a single number. Give one value for each example or token, not "
            "their mean. If the loss does that and the data is a pipeline, did you forget "
            ".batch(n)?"
        )
    return jnp.ones(len(values), bool)


def _spread(weights: jax.Array, values: jax.Array, what: str) -> jax.Array:
    """Broadcast `weights` to the shape of `values`, matching the leading axes."""
    # NumPy's broadcasting matches the trailing axes, which would be the wrong ones.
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
