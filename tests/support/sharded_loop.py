"""A loop on four devices, of one host or several. Its integers come out the same on any machine."""

import contextlib
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxresume as jr


def loop(directory, stop_at=None):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    rows, whole = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    shardings = {"w": rows, "small": rows, "key": whole}

    def make():
        # OCDBT keeps values of up to 1,024 bytes in its index, and larger ones in files.
        w = jnp.arange(4 * 300, dtype="uint32")
        return {"w": w, "small": w[:4], "key": jax.random.key(5)}

    def step(state, batch):
        total = batch["id"].sum().astype("uint32")
        return {**state, "w": state["w"] * 3 + total, "small": state["small"] * 5 + total}

    step = jax.jit(step, out_shardings=shardings)
    state = jax.jit(make, out_shardings=shardings)()
    stream = jr.Stream({"id": np.arange(16)}, batch_size=4, epochs=2)
    run = jr.Run(directory, state, stream, batch_sharding=rows)
    with contextlib.suppress(jr.Stopped, jr.Preempted), run:
        for batch in run:
            run.state = step(run.state, batch)
            run.log(total=batch["id"].sum())
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)
    return run


if __name__ == "__main__":
    coordinator, count, number, directory, stop_at = sys.argv[1:]
    jr.connect(coordinator, int(count), int(number))
    loop(directory, int(stop_at))
