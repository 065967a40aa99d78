"""Checkpoints for the checkpoint commands: by stock Orbax in each of its layouts, and by a run."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import v1

import jaxresume as jr
from tests.support.loops import make_stream

LAYOUTS = ["v0", "v0-files", "v0-manager", "v1", "v1-manager"]


def tree(shift=0):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    rng = np.random.default_rng(0)

    def spread(array, *spec):
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))

    return {
        "params": {
            "rows": spread(rng.random((64, 96), np.float32) + shift, "data"),
            "columns": spread(rng.random((3, 16)).astype(jnp.bfloat16), None, "data"),
        },
        "keys": [jax.random.key(3), jax.random.split(jax.random.key(4, impl="rbg"))],
        "count": 7,
        "wide": np.array([2**40, -1]),
        "hollow": {},
    }


def write_stock(folder):
    assert jax.device_count() == 8
    ocp.PyTreeCheckpointer().save(folder / "v0", tree())
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder / "v0-files", tree())
    v1.save(folder / "v1", tree())
    options = ocp.CheckpointManagerOptions(
        step_prefix="checkpoint", step_format_fixed_length=4, best_fn=lambda m: m["loss"]
    )
    with ocp.CheckpointManager(folder / "v0-manager", options=options) as manager:
        for step, loss in ((0, 1.0), (10, 2.0)):
            manager.save(step, args=ocp.args.StandardSave(tree(10 - step)), metrics={"loss": loss})
    with v1.training.Checkpointer(folder / "v1-manager") as manager:
        for step, loss in ((0, 1.0), (10, 2.0)):
            manager.save(step, tree(10 - step), metrics={"loss": loss})
    with ocp.CheckpointManager(folder / "items") as manager:
        items = ocp.args.Composite(
            model=ocp.args.PyTreeSave({"w": np.ones(2), "name": "tiny"}),
            optimizer=ocp.args.StandardSave({"mu": np.zeros(2)}),
            data=ocp.args.JsonSave({"next_index": 5}),
        )
        manager.save(1, args=items)


def save_once(directory, state):
    """A run whose checkpoint 1 holds `state`, and a counter `n`."""
    with jr.Run(directory, {**state, "n": jnp.int32(0)}, make_stream(), steps=1) as run:
        for _ in run:
            run.state = {**run.state, "n": run.state["n"] + 1}
    return directory


if __name__ == "__main__":
    write_stock(Path(sys.argv[1]))
