"""A Linen model under the trainer:

jaxresume train configs/own_task.yaml task.name=examples/linen_task.py:make_task run_dir=runs/linen
"""

import flax.linen as nn
import numpy as np
import optax

import jaxresume as jr


class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(self.width)(x))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


def quadrants(count, seed):
    points = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    return {"x": points, "y": (points.prod(axis=1) > 0).astype(np.int32)}


def loss(model, batch, rngs):
    logits = model(batch["x"])  # The trainer supplies `train`, the keys and batch statistics.
    values = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return jr.Loss(values, metrics={"accuracy": logits.argmax(-1) == batch["y"]})


def make_task(width: int = 128) -> jr.Task:
    model = jr.linen(Net(width), np.zeros((1, 2), np.float32))
    return jr.Task(model, loss, train=quadrants(4000, seed=0), eval=quadrants(1000, seed=1))
