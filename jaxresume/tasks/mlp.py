"""A classifier of arrays `x` into the classes `y`."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field

from jaxresume.config.value_types import Count
from jaxresume.tasks import classifier
from jaxresume.tasks.data import TaskData
from jaxresume.training.task import Task


class MLP(nnx.Module):
    def __init__(self, widths: Sequence[int], dropout: float, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.dropout = nnx.Dropout(dropout)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = classifier.as_floats(x.reshape(len(x), -1))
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
    widths = [math.prod(data.row_shape("x")), *hidden, classifier.count_classes(data, classes)]
    return Task(model=lambda rngs: MLP(widths, dropout, rngs), loss=classifier.loss)
