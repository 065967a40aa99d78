"""Your own training step, made resumable. Kill it at any moment and run it again."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxresume as jr

rng = np.random.default_rng(0)
x = rng.normal(size=(10_000, 16)).astype(np.float32)
y = x @ rng.normal(size=16).astype(np.float32)

settings = {"learning_rate": 0.02}
optimizer = optax.adam(**settings)


def make_state():
    weights = jnp.zeros(16)
    return {"weights": weights, "optimizer": optimizer.init(weights)}


@jax.jit(donate_argnums=0)
def train_step(state, batch):
    def loss_of(weights):
        return jnp.mean((batch["x"] @ weights - batch["y"]) ** 2, where=batch["example_mask"])

    loss, gradients = jax.value_and_grad(loss_of)(state["weights"])
    updates, moments = optimizer.update(gradients, state["optimizer"])
    return {"weights": state["weights"] + updates, "optimizer": moments}, loss


directory = sys.argv[1] if len(sys.argv) > 1 else "runs/own_loop"
stream = jr.Stream({"x": x, "y": y}, batch_size=64, seed=0, epochs=5)
with jr.Run(directory, make_state, stream, every="5m", settings=settings) as run:
    for batch in run:
        run.state, loss = train_step(run.state, batch)
        run.log(loss=loss)

print(f"mean squared error: {np.mean((x @ run.state['weights'] - y) ** 2):.6f}")
