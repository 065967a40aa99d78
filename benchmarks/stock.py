"""A training script from stock Grain, Orbax and Optax: python stock.py CONFIG.json

It trains the same GPT, saves every `checkpoint.every_steps`, and resumes. Like jaxresume it does
not compress, which is the faster choice. It imports nothing of jaxresume, to start fast.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grain
import jax
import jax.numpy as jnp
import managers
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

INIT = nnx.initializers.normal(0.02)


class Block(nnx.Module):
    def __init__(self, heads: int, width: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, kernel_init=INIT, rngs=rngs)
        self.attention_out = nnx.Linear(width, width, kernel_init=INIT, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.mlp_in = nnx.Linear(width, 4 * width, kernel_init=INIT, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * width, width, kernel_init=INIT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += self.attention_out(attended.reshape(x.shape))
        return x + self.mlp_out(jax.nn.gelu(self.mlp_in(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, task: dict[str, Any], length: int) -> None:
        rngs, width = nnx.Rngs(0), task["width"]
        self.tokens = nnx.Embed(256, width, embedding_init=INIT, rngs=rngs)
        self.positions = nnx.Embed(length, width, embedding_init=INIT, rngs=rngs)
        self.blocks = nnx.List([Block(task["heads"], width, rngs) for _ in range(task["layers"])])
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions.embedding[...]
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def main(config: dict[str, Any], after_step: Callable[..., None] = lambda *_: None) -> None:
    folder, task = Path(config["run_dir"]), config["task"]
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(folder.parent / "stock-cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rows = np.asarray(np.load(config["data"]["train"], mmap_mode="r"))
    dataset = grain.MapDataset.source(rows).shuffle(seed=0).repeat()
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = iter(dataset.batch(config["data"]["batch_size"]).to_iter_dataset(options))

    length = rows.shape[1] - 1
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    graph, params = nnx.split(nnx.eval_shape(lambda: GPT(task, length)))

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
            params = jax.jit(lambda: nnx.state(GPT(task, length)))()
            state = {"params": params, "optimizer": jax.jit(optimizer.init)(params)}
        for step in range(start + 1, config["train"]["steps"] + 1):
            state, loss = train_step(state, next(batches))
            after_step(step, loss, manager)
            if step == start + 1 or step % 100 == 0:
                print(f"step {step} loss {float(loss):.4f}", file=sys.stderr, flush=True)
            if step % every == 0:
                data = grain.checkpoint.CheckpointSave(batches)
                manager.save(
                    step, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state), data=data)
                )


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
