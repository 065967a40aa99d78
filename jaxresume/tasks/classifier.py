"""The data checks and the loss that the classifiers `mlp` and `resnet` share."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxresume.data.mixture import members_of
from jaxresume.errors import Refused
from jaxresume.tasks import labels
from jaxresume.tasks.data import TaskData
from jaxresume.training.task import Loss


def count_classes(data: TaskData, given: int | None) -> int:
    """Check `x` and `y`, and return the number of classes. `given` is `task.classes`."""
    if math.prod(data.row_shape("x")) == 0:
        raise Refused("x holds no values for a record: its rows are empty.")
    if len(types := data.types("x")) > 1 and "uint8" in types:
        found = " but ".join(f"{dtype} in {name}" for dtype, name in types.items())
        raise Refused(f"x is {found}. Only uint8 is scaled to 0..1, so give them all one type.")
    sources = data.sources_with("y")
    classes = given or max(1, *map(labels.classes_in, members_of(data.train)))
    for source in sources:
        labels.require_classes(source, classes)
    return classes


def as_floats(x: jax.Array) -> jax.Array:
    return x / 255 if x.dtype == jnp.uint8 else x.astype(jnp.float32)  # bytes are pixels


def loss(model: Callable[..., jax.Array], batch: dict[str, jax.Array], rngs: nnx.Rngs) -> Loss:
    logits, wanted = model(batch["x"], rngs), labels.as_indices(batch["y"])
    values = optax.softmax_cross_entropy_with_integer_labels(logits, wanted)
    return Loss(values, metrics={"accuracy": logits.argmax(-1) == wanted})
