"""Your own model, loss and data under the trainer: jaxresume train configs/own_task.yaml"""

import numpy as np
import optax
from flax import nnx

import jaxresume as jr


class Net(nnx.Module):
    def __init__(self, width, rngs):
        self.hidden = nnx.Linear(2, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)
        self.out = nnx.Linear(width, 2, rngs=rngs)

    def __call__(self, x, rngs=None):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x))), rngs=rngs))


def rings(count, seed):
    points = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    return {"x": points, "y": (np.hypot(*points.T) > 1.2).astype(np.int32)}


def jitter(record, generator):
    return {**record, "x": record["x"] + generator.normal(0, 0.02, 2).astype(np.float32)}


def make_task(width: int = 128) -> jr.Task:
    def loss(model, batch, rngs):
        logits = model(batch["x"], rngs=rngs)
        values = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        return jr.Loss(values, metrics={"accuracy": logits.argmax(-1) == batch["y"]})

    return jr.Task(
        model=lambda rngs: Net(width, rngs),
        loss=loss,
        train=rings(4000, seed=0),
        eval=rings(1000, seed=1),
        transform=jitter,
    )
