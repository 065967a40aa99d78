"""A task with every kind of state: dropout, batch statistics, a custom variable, Adam, an EMA."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxresume as jr


class Seen(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self, rngs, width):
        self.layers = nnx.List([nnx.Linear(6, width, rngs=rngs), nnx.Linear(width, 3, rngs=rngs)])
        self.norm = nnx.BatchNorm(width, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.seen = Seen(jnp.zeros(6))

    def __call__(self, x):
        self.seen[...] += x.sum(0)
        return self.layers[1](self.dropout(nnx.relu(self.norm(self.layers[0](x)))))


def make_task(width: int = 16, noise: float = 0.1, poisoned: tuple[int, ...] = ()):
    """Records of `poisoned` numbers are NaN."""

    def loss(model, batch, rngs):
        logits = model(batch["x"]).astype("float32")
        return jr.Loss(optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]))

    def transform(record, generator):
        x = record["x"] + generator.normal(0, noise, 6).astype("float32")
        return {**record, "x": x * np.nan if record.get("id") in poisoned else x}

    return jr.Task(
        model=lambda rngs: Net(rngs, width),
        loss=loss,
        optimizer=lambda rate: optax.chain(optax.adam(rate), optax.ema(0.5)),
        transform=transform,
    )
