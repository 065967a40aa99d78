"""A training script from stock Grain, Orbax and Optax: python stock.py CONFIG.json

It trains the same GPT, saves every `checkpoint.every_steps`, and resumes. Like jaxresume it does
not compress, which is the faster choice.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import grain
import jax
import managers
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from jaxresume.tasks.gpt import GPT, Shape


def main(config: dict[str, Any]) -> None:
    folder, task = Path(config["run_dir"]), config["task"]
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(folder.parent / "stock-cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rows = np.asarray(np.load(config["data"]["train"], mmap_mode="r"))
    dataset = grain.MapDataset.source(rows).shuffle(seed=0).repeat()
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = iter(dataset.batch(config["data"]["batch_size"]).to_iter_dataset(options))

    shape = Shape(256, rows.shape[1] - 1, task["layers"], task["heads"], task["width"], 0.0)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    graph, params = nnx.split(nnx.eval_shape(lambda: GPT(shape, nnx.Rngs(0))))

    @jax.jit(donate_argnums=0)
    def train_step(state: Any, tokens: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            logits = nnx.merge(graph, params)(tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        value, gradients = jax.value_and_grad(loss)(state["params"])
        changes, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        return {
            "params": optax.apply_updates(state["params"], changes),
            "optimizer": moments,
        }, value

    every = config["checkpoint"]["every_steps"]
    options = {"max_to_keep": 2, "cleanup_tmp_directories": True}
    with managers.manager(folder, compress=False, **options) as manager:
        if start := manager.latest_step() or 0:
            here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
            like = {"params": params, "optimizer": jax.eval_shape(optimizer.init, params)}
            like = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), like
            )
            wanted = ocp.args.Composite(
                state=managers.restoring(like),
                data=grain.checkpoint.CheckpointRestore(batches),
            )
            state = manager.restore(start, args=wanted).state
        else:
            params = jax.jit(lambda: nnx.state(GPT(shape, nnx.Rngs(0))))()
            state = {"params": params, "optimizer": jax.jit(optimizer.init)(params)}
        for step in range(start + 1, config["train"]["steps"] + 1):
            state, loss = train_step(state, next(batches))
            if step == start + 1 or step % 100 == 0:
                print(f"step {step} loss {float(loss):.4f}", file=sys.stderr, flush=True)
            if step % every == 0:
                data = grain.checkpoint.CheckpointSave(batches)
                manager.save(
                    step, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state), data=data)
                )


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
