"""A loop of one's own on a two-axis mesh, where every host holds every row of the batch."""

import json
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxresume as jr


def main(coordinator, count, number, directory, die_at):
    jr.connect(coordinator, int(count), int(number))
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "rows"))
    specs = {"w": P("rows", "model"), "key": P(), "weak": P()}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}

    def make():
        key = jax.random.key(0)
        return {"w": jax.random.normal(key, (8, 32)), "key": key, "weak": jnp.asarray(0.1)}

    def step(state, batch):
        key, noise = jax.random.split(state["key"])
        x = batch["x"] + jax.random.normal(noise, batch["x"].shape)
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean(jnp.sin(x @ w)))(state["w"])
        return {**state, "w": state["w"] - state["weak"] * gradient, "key": key}, loss

    step = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))
    stream = jr.Stream({"x": np.arange(240.0).reshape(30, 8) / 99}, batch_size=8, epochs=4)
    state, rows = jax.jit(make, out_shardings=shardings), NamedSharding(mesh, P("rows"))
    with jr.Run(directory, state, stream, every_steps=3, batch_sharding=rows) as run:
        held = [shard.data.shape for shard in run.state["w"].addressable_shards]
        for batch in run:
            run.state, loss = step(run.state, batch)
            run.log(loss=loss)
            if run.step == int(die_at):
                os.kill(os.getpid(), signal.SIGKILL)
    sorted_labels = jr.Stream({"y": np.arange(400) // 100}, batch_size=64)
    print(json.dumps({"held": held, "labels": next(iter(sorted_labels))["y"].tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
