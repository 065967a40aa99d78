"""A loop with a frozen base and a small adapter. Its integers come out the same on any machine.

As a module to run: the three arguments of `jr.connect` (with a count of 1, it is not called), the
run's directory, `loop`'s keywords as JSON, and a JSON list of faults: see faults.py.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxresume as jr
from jaxresume.errors import Error
from jaxresume.storage import growing
from tests.support import faults

BASE_BYTES = 4 * (256 * 256 + 512)


def make_state(seed=0):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))

    def placed(count, *spec):
        array = np.random.default_rng([seed, np.prod(count)]).integers(
            2**32, size=count, dtype="u4"
        )
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    base = {"rows": placed((256, 256), "data"), "whole": placed(512)}
    return {"base": base, "adapter": placed(2048, "data")}


@jax.jit(donate_argnums=0)
def step(state, batch):
    base = sum(leaf.sum(dtype=jnp.uint32) for leaf in state["base"].values())
    adapter = state["adapter"] * 3 + base + batch["id"].sum().astype(jnp.uint32)
    return {**state, "adapter": adapter}, adapter[0] % 1000


def loop(directory, *, seed=0, stop_at=None, each=None, **options):
    """Eight steps, of which the even ones are saved. `each` is called after each step."""
    options = {"frozen": ["base"], "every_steps": 2, "every_epochs": None, **options}
    stream = jr.Stream({"id": np.arange(16)}, batch_size=4, epochs=2)
    run = jr.Run(directory, make_state(seed), stream, **options)
    with contextlib.suppress(*(jr.Preempted,) * bool(stop_at)), run:
        for batch in run:
            run.state, loss = step(run.state, batch)
            run.log(loss=loss)
            if each:
                each(run)
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)
    return run


def expected(steps=8):
    """The state after so many steps, with no Run and no checkpoint."""
    state = make_state()
    for _, batch in zip(range(steps), jr.Stream({"id": np.arange(16)}, batch_size=4), strict=False):
        state, _ = step(state, batch)
    return state


def copies(run):
    return sorted(path for path in run.glob("frozen/*") if path.name != "damaged")


def once_saved(run, step):
    while not os.path.exists(f"{run}/checkpoints/{step}"):
        time.sleep(0.005)


def mishaps(directory):
    """An `each` that loses the frozen copy in step 3, and changes one frozen value in step 5."""

    def each(run):
        if run.step == 3 and jax.process_index() == 0:
            once_saved(directory, 2)
            shutil.rmtree(f"{directory}/frozen")
        if run.step == 5:
            run.state["base"]["rows"] = jax.jit(lambda x: x.at[-1, -1].add(1))(
                run.state["base"]["rows"]
            )

    return each


if __name__ == "__main__":
    coordinator, count, number, directory, options, planned = sys.argv[1:]
    for fault in json.loads(planned):
        faults.install(*fault)
    growing.GAP_SECONDS = 0
    if int(count) > 1:
        jr.connect(coordinator, int(count), int(number))
    try:
        options = json.loads(options)
        loop(directory, each=mishaps(directory) if options.pop("mishaps", 0) else None, **options)
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
