"""A classifier of arrays `x` into integer labels `y`."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from pydantic import Field

from jaxresume.config.schema import Count
from jaxresume.errors import Refused
from jaxresume.tasks.data import TaskData
from jaxresume.training.task import Loss, Task


class MLP(nnx.Module):
    def __init__(self, widths: Sequence[int], dropout: float, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.dropout = nnx.Dropout(dropout)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = x.reshape(len(x), -1)
        x = x / 255 if x.dtype == jnp.uint8 else x.astype(jnp.float32)  # bytes are pixels
        *hidden, last = self.layers
        for layer in hidden:
            x = self.dropout(nnx.relu(layer(x)), rngs=rngs)
        return last(x).astype(jnp.float32)


def make_task(
    data: TaskData,
    hidden: tuple[Count, ...] = (256, 128),
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    classes: Count | None = None,
) -> Task:
    features = math.prod(data.row_shape("x"))
    if features == 0:
        raise Refused("x holds no values for a record: its rows are empty.")
    if math.prod(data.row_shape("y")) != 1:
        raise Refused("y must hold one label for each record, not a vector. Take its argmax.")
    classes = classes or max(1, data.largest("y") + 1)
    data.require("y", range(classes), f"there are {classes} classes (task.classes)")
    return Task(model=lambda rngs: MLP([features, *hidden, classes], dropout, rngs), loss=_loss)


def _loss(model: Any, batch: dict[str, jax.Array], rngs: nnx.Rngs) -> Loss:
    logits, labels = model(batch["x"], rngs), batch["y"].reshape(-1).astype(jnp.int32)
    values = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return Loss(values, metrics={"accuracy": logits.argmax(-1) == labels})
