"""Tasks with the faults that make a resume silently wrong."""

import itertools
import os

import jax
import numpy as np
from flax import nnx

import jaxresume as jr


def make_task(fault: str):
    x = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
    generator, calls = np.random.default_rng(0), itertools.count()
    if fault == "source":
        x[:, 0] += os.getpid()

    def transform(record, _):
        return {"x": record["x"] + generator.normal(size=3).astype("float32")}

    def outside():
        return np.float32(next(calls) if fault == "counter" else np.random.random())

    def loss(model, batch, rngs):
        target = 1.0
        if fault in ("counter", "chance"):
            shape = jax.ShapeDtypeStruct((), "float32")
            target = jax.pure_callback(lambda _: outside(), shape, batch["x"])
        return jr.Loss((model(batch["x"])[:, 0] - target) ** 2)

    return jr.Task(
        model=lambda rngs: nnx.Linear(3, 1, rngs=rngs),
        loss=loss,
        train={"x": x},
        transform=transform if fault == "generator" else None,
    )
