"""The train step of `llama` and of `gpt` on a CPU, beside `transformers` with PyTorch.

Both sides take AdamW steps in float32 on the same batch, with random weights in the same shape.
PyTorch has its fused attention and its fused optimizer. It does not check for overflows, as we do.
A third contender makes only the matrix products of the weights in XLA: no step of ours can
be faster than that.
"""

from jaxresume import allocator

allocator.keep_freed_memory()  # As `jaxresume train` does. PyTorch gains from it too.

# ruff: noqa: E402
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import measure
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from jaxresume.job import prepare
from jaxresume.training.program import Program

SMOLLM2 = {"layers": 30, "heads": 9, "kv_heads": 3, "width": 576, "hidden": 1536}
GPT = {"layers": 4, "heads": 4, "width": 256}


def ours(task: dict[str, object], tokens: NDArray[np.int32]) -> Callable[[], object]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "tokens.npy", tokens)
        data = {"train": f"{folder}/tokens.npy", "batch_size": len(tokens)}
        config = {"run_dir": f"{folder}/run", "task": task, "data": data, "train": {"steps": 100}}
        job = prepare(config, ())
    program = Program(job.task, job.config, jax.devices()[:1])
    rows = {"tokens": tokens, "example_mask": np.ones(len(tokens), bool)}
    batch = jax.device_put(rows, program.batch_sharding)
    state, train_step = program.initial_state(), program.train_step(100)

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(train_step(state, batch))

    return step


def theirs(
    config: transformers.PretrainedConfig, tokens: NDArray[np.int32]
) -> Callable[[], object]:
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    rows = torch.from_numpy(tokens).long()

    def step() -> None:
        logits = model(rows[:, :-1], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def products_alone(config: transformers.PretrainedConfig, tokens: int) -> Callable[[], object]:
    """For each weight matrix, the forward product and the two of the backward pass."""
    model = transformers.AutoModelForCausalLM.from_config(config)
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    weights = [
        jax.device_put(layer.weight.detach().numpy())
        for layer in model.modules()
        if isinstance(layer, kinds)
    ]
    rows = {size: jnp.ones((tokens, size)) for weight in weights for size in weight.shape}

    @jax.jit
    def products(weight: jax.Array, left: jax.Array, right: jax.Array) -> list[jax.Array]:
        narrow, wide = sorted((left, right), key=jnp.size)
        return [left @ weight, right @ weight.T, narrow.T @ wide]

    def step() -> None:
        for weight in weights:
            jax.block_until_ready(products(weight, *(rows[size] for size in weight.shape)))

    return step


def compare(
    title: str,
    task: dict[str, object],
    config: transformers.PretrainedConfig,
    batch: int,
    rounds: int,
    target: str,
) -> None:
    tokens = np.random.default_rng(0).integers(0, config.vocab_size, (batch, 257), np.int32)
    steps = {
        "jaxresume": ours({**task, "vocab_size": config.vocab_size}, tokens),
        "transformers": theirs(config, tokens),
        "XLA's matrix products alone": products_alone(config, batch * 256),
    }

    def rate(name: str) -> Callable[[], float]:
        return lambda: batch * 256 / measure.seconds(steps[name])

    results = measure.in_turns({name: rate(name) for name in steps}, rounds)
    measure.report(f"{title}, {batch} x 256 tokens", "tokens/s", results, target)


def main(rows: list[str]) -> None:
    if "gpt" in rows:
        config = transformers.GPT2Config(
            vocab_size=256,
            n_positions=256,
            n_layer=GPT["layers"],
            n_head=GPT["heads"],
            n_embd=GPT["width"],
            activation_function="gelu_pytorch_tanh",  # The same function as the default, fused.
            **dict.fromkeys(["embd_pdrop", "resid_pdrop", "attn_pdrop"], 0.0),
            **dict.fromkeys(["bos_token_id", "eos_token_id"]),
        )
        compare("A small gpt's step", {"name": "gpt", **GPT}, config, 8, 21, ">= 1.1")
    if "llama" in rows:
        smollm2 = transformers.LlamaConfig(
            vocab_size=49152,
            num_hidden_layers=SMOLLM2["layers"],
            num_attention_heads=SMOLLM2["heads"],
            num_key_value_heads=SMOLLM2["kv_heads"],
            hidden_size=SMOLLM2["width"],
            intermediate_size=SMOLLM2["hidden"],
            tie_word_embeddings=True,
        )
        task = {"name": "llama", **SMOLLM2, "tie_embeddings": True}
        compare("SmolLM2-135M's step", task, smollm2, 2, 5, ">= 1.2")


if __name__ == "__main__":
    main(sys.argv[1:] or ["gpt", "llama"])
