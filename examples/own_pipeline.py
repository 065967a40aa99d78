"""A Grain pipeline of your own, made resumable. Kill it at any moment and run it again."""

import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np

import jaxresume as jr

rng = np.random.default_rng(0)
x = rng.normal(size=(2_000, 16)).astype(np.float32)
y = x @ rng.normal(size=16).astype(np.float32)

dataset = (
    grain.MapDataset.range(len(x))[jax.process_index() :: jax.process_count()]
    .shuffle(seed=0)
    .repeat(3)
    .map(lambda index: (x[index], y[index]))
    .to_iter_dataset(grain.ReadOptions(num_threads=0))
    .filter(lambda example: abs(example[1]) < 8)  # So the number of steps is not known.
    .batch(64, drop_remainder=True)
)


@jax.jit
def train_step(weights, inputs, targets):
    loss, gradients = jax.value_and_grad(lambda w: jnp.mean((inputs @ w - targets) ** 2))(weights)
    return weights - 0.1 * gradients, loss


directory = sys.argv[1] if len(sys.argv) > 1 else "runs/own_pipeline"
with jr.Run(directory, {"weights": jnp.zeros(16)}, dataset, every="5m") as run:
    for inputs, targets in run:
        weights, loss = train_step(run.state["weights"], inputs, targets)
        run.state = {"weights": weights}
        run.log(loss=loss)

print(f"{run.step} steps; mean squared error: {np.mean((x @ run.state['weights'] - y) ** 2):.6f}")
