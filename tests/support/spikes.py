"""A loop whose loss jumps at poisoned records, and a task that does the same under the trainer.

As a script: the three arguments of `jr.connect`, a run directory, and the loop's options as JSON.
"""

import contextlib
import json
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxresume as jr
from jaxresume.tools.status import status
from tests.support.loops import Crash
from tests.support.runs import bits

BATCH = 4
POLICY = {"window": 12, "skip_before": 3, "skip_after": 2}


def columns(poisoned=(), batches=40, poison=50.0):
    """Read in order, each of the `poisoned` batches, counted from 1, has one bad record."""
    harm = np.zeros(batches * BATCH, np.float32)
    harm[[(number - 1) * BATCH for number in poisoned]] = poison
    return {"id": np.arange(len(harm)), "harm": harm}


def stream(poisoned=(), batches=40, poison=50.0, **options):
    options = {"batch_size": BATCH, "epochs": 1, "shuffle": False, **options}
    return jr.Stream(columns(poisoned, batches, poison), **options)


def make_state():
    return {"w": jnp.linspace(0, 1, 512), "harm": jnp.float32(0)}


@jax.jit(donate_argnums=0)
def step(state, batch):
    """The harm stays in the state, and the weights depend on every example and on their order."""
    w = jnp.sin(state["w"] + (batch["id"] * jnp.arange(1, BATCH + 1)).sum())
    harm = state["harm"] + batch["harm"].sum()
    wobble = batch["id"][0] // BATCH % 3
    return {"w": w, "harm": harm}, 1 + 0.1 * wobble + 0.05 * w[0] + harm


def loop(directory, data, *, state=make_state, faults=(), events=(), each=None, **options):
    """`faults` are the steps at which the machine errs, once each.

    `events` are pairs of a count of this launch's steps, and "crash" or a signal's name.
    """
    faults, events, made = list(faults), dict(events), 0
    options = {"on_spike": POLICY, "every_epochs": None, **options}
    run = jr.Run(directory, state, data, **options)
    with contextlib.suppress(*((Crash, jr.Preempted) if events else ())), run:
        for batch in run:
            if run.step in faults:
                faults.remove(run.step)
                run.state = {**run.state, "harm": run.state["harm"] + 7}
            run.state, loss = step(run.state, batch)
            run.log(loss=loss)
            if each:
                each(run)
            if (event := events.get(made := made + 1)) == "crash":
                raise Crash
            if event:
                signal.raise_signal(signal.Signals[event])
    return run


def without(gone, batches=40):
    """The state of a bare loop that never sees these batches, counted from 1."""
    state = make_state()
    for number, batch in enumerate(stream(batches=batches), 1):
        if number not in gone:
            state, _ = step(state, batch)
    return bits(state)


def outcomes(directory):
    return [(x.step, x.outcome, x.skip_steps) for x in status(directory).recoveries]


def make_task(poisoned: tuple[int, ...] = (), poison: float = 300.0):
    """Noisy linear regression on 240 records."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 3)).astype("float32")
    y = (x.sum(1) + rng.normal(size=len(x))).astype("float32")
    y[list(poisoned)] = poison

    def loss(model, batch, rngs):
        return jr.Loss(optax.huber_loss(model(batch["x"])[:, 0], batch["y"]))

    return jr.Task(
        model=lambda rngs: nnx.Linear(3, 1, rngs=rngs), loss=loss, train={"x": x, "y": y}
    )


def task_config(run_dir, poisoned=(130,), **task):
    """30 steps, of which the 17th has record 130. The schedule follows the limit."""
    return {
        "run_dir": str(run_dir),
        "task": {"name": "tests.support.spikes:make_task", "poisoned": list(poisoned), **task},
        "data": {"batch_size": 8, "shuffle": False},
        "train": {"epochs": 1, "on_spike": POLICY},
        "optimizer": {"learning_rate": 1e-2, "schedule": "cosine"},
        "checkpoint": {"every_steps": 5},
    }


if __name__ == "__main__":
    import grain

    address, count, number, directory, given = sys.argv[1:]
    jr.connect(address, int(count), int(number))
    given = json.loads(given)
    data = stream(poisoned := given.pop("poisoned"))
    if given.pop("pipeline", False):
        whole, rows = columns(poisoned), np.arange(40 * BATCH).reshape(40, int(count), -1)
        own = [{key: x[at] for key, x in whole.items()} for at in rows[:, int(number)]]
        data = grain.MapDataset.source(own)
    loop(directory, data, **given)
