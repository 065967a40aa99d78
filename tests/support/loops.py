"""A tiny loop of one's own, whose state depends on every example and on their order."""

import contextlib
import signal

import jax
import jax.numpy as jnp
import numpy as np

import jaxresume as jr


class Crash(Exception):
    pass


def make_stream(size=10, **options):
    return jr.Stream({"id": np.arange(size)}, **{"batch_size": 4, "epochs": 3, **options})


def make_state():
    return {"w": jnp.linspace(0, 1, 2048), "count": jnp.int32(0)}


@jax.jit(donate_argnums=0)
def step(state, batch):
    ids = (batch["id"] + 1) * batch["example_mask"] * jnp.arange(1, len(batch["id"]) + 1)
    w = jnp.sin(state["w"] + ids.sum())
    return {"w": w, "count": state["count"] + 1}, w[0] ** 2


def loop(directory, stream=None, *, state=make_state, stop_at=None, crash_at=None, each=None, **kw):
    """Run to the end, or to a SIGTERM in `stop_at`, or to an exception in `crash_at`."""
    expected = (jr.Preempted,) * bool(stop_at) + (Crash,) * bool(crash_at)
    run = jr.Run(directory, state, stream or make_stream(), **kw)
    run.seen = []
    with contextlib.suppress(*expected), run:
        for batch in run:
            if run.step == crash_at:
                raise Crash
            run.seen.append(np.asarray(batch["id"])[np.asarray(batch["example_mask"])].tolist())
            run.state, loss = step(run.state, batch)
            run.log(loss=loss)
            if each:
                each(run)
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)
    return run
