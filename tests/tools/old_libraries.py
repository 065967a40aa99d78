"""Writes tests/fixtures/old-libraries. Run it once with each Orbax, outside the project's venv:

    python tests/tools/old_libraries.py tests/fixtures/old-libraries

The fixtures are from Python 3.10, jax 0.4.20, flax 0.7.5, tensorstore 0.1.51, and orbax-checkpoint
0.2.3 and 0.4.4.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np


def tree(step):
    return {
        "dense": {
            "kernel": jnp.arange(12, dtype="float32").reshape(3, 4) + step,
            "bias": jnp.arange(4).astype("bfloat16"),
        },
        "moments": [np.array([2**40, -1]), np.float32(0.5)],
        "step": step,
    }


def write(folder):
    import optax
    import orbax.checkpoint as ocp
    from flax import config, serialization
    from flax.training import checkpoints

    def some_in_msgpack(state):
        return jax.tree_util.tree_map(lambda x: ocp.SaveArgs(aggregate=np.ndim(x) < 2), state)

    def manager(name, checkpointers, **options):
        options = ocp.CheckpointManagerOptions(create=True, **options)
        return ocp.CheckpointManager(folder / name, checkpointers, options)

    if ocp.__version__ == "0.2.3":
        jax.config.jax_coordination_service = False  # A flag of the JAX of its day.
        state = tree(10)
        manager("orbax-0.2", ocp.PyTreeCheckpointer()).save(
            10, state, {"save_args": some_in_msgpack(state)}
        )
        return
    items = {
        "params": ocp.PyTreeCheckpointer(),
        "data": ocp.Checkpointer(ocp.JsonCheckpointHandler()),
    }
    with_items = manager("orbax-0.4-items", items, best_fn=lambda metrics: metrics["loss"])
    for step in (9, 10):
        state = {"params": tree(step), "data": {"next_index": step}}
        with_items.save(step, state, metrics={"loss": step / 10})
    state = tree(10)
    ocp.PyTreeCheckpointer().save(
        folder / "orbax-0.4-mixed", state, save_args=some_in_msgpack(state)
    )
    for step in (9, 10):
        checkpoints.save_checkpoint(folder / "flax-0.7", tree(step), step, prefix="model-", keep=2)
    odd = {"z": 1j, "name": "tiny", "none": None, "hollow": {}, "adam": optax.adam(1.0).init(1.0)}
    checkpoints.save_checkpoint(folder / "flax-0.7-odd-leaves", odd, 1)
    config.update("flax_use_orbax_checkpointing", False)
    serialization.MAX_CHUNK_SIZE = 20  # Flax cuts arrays of over a GiB into chunks.
    for step in (9, 10):
        checkpoints.save_checkpoint(folder / "flax-0.7-files", tree(step), step, keep=2)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
