"""What the tasks share that sort arrays `x` into integer labels `y`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxresume.errors import Refused
from jaxresume.tasks.data import TaskData
from jaxresume.training.task import Loss


def count_classes(data: TaskData, given: int | None) -> int:
    if math.prod(data.row_shape("x")) == 0:
        raise Refused("x holds no values for a record: its rows are empty.")
    if math.prod(data.row_shape("y")) != 1:
        raise Refused("y must hold one label for each record, not a vector. Take its argmax.")
    if len(types := data.types("x")) > 1 and "uint8" in types:
        found = " but ".join(f"{dtype} in {name}" for dtype, name in types.items())
        raise Refused(f"x is {found}. Only uint8 is scaled to 0..1, so give them all one type.")
    classes = given or max(1, data.largest("y") + 1)
    data.require("y", range(classes), f"there are {classes} classes (task.classes)")
    return classes


def as_floats(x: jax.Array) -> jax.Array:
    return x / 255 if x.dtype == jnp.uint8 else x.astype(jnp.float32)  # bytes are pixels


def loss(model: Any, batch: dict[str, jax.Array], rngs: nnx.Rngs) -> Loss:
    logits, labels = model(batch["x"], rngs), batch["y"].reshape(-1).astype(jnp.int32)
    values = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return Loss(values, metrics={"accuracy": logits.argmax(-1) == labels})
