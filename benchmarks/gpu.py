"""On a GPU: what deterministic mode, and the trainer, cost the model of configs/gpu.yaml."""

import contextlib
import itertools
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import measure
import numpy as np

from jaxresume.job import prepare
from jaxresume.trainer import Training, set_up
from jaxresume.training import compilation_cache

BATCH, LENGTH, STEPS = 32, 512, 10
MODES = {
    "deterministic, the default": [],
    "train.deterministic=false": ["train.deterministic=false"],
    "and task.attention=cudnn": ["train.deterministic=false", "task.attention=cudnn"],
}


def tokens_per_second(steps: Iterator[Any]) -> float:
    began = time.perf_counter()
    *_, last = itertools.islice(steps, STEPS)
    jax.block_until_ready(last)
    return STEPS * BATCH * LENGTH / (time.perf_counter() - began)


def bare_loop(training: Training, batch: Any) -> Iterator[Any]:
    state, step = training.program.initial_state(), training.program.train_step(10**6)
    while True:
        state, metrics = step(state, batch)
        yield metrics


@compilation_cache.enabled()
def main(folder: Path, cleanup: contextlib.ExitStack) -> None:
    np.save(folder / "a.npy", np.random.default_rng(0).integers(0, 50257, 10**7, np.uint16))
    config = {
        "task": {"name": "gpt", "layers": 6, "heads": 6, "width": 384, "vocab_size": 50304},
        "data": {"train": folder / "a.npy", "batch_size": BATCH, "sequence_length": LENGTH},
        "train": {"steps": 10**6, "precision": "bfloat16"},
        "log": {"tensorboard": True},
    }
    trainings = {
        name: set_up(prepare({**config, "run_dir": folder / name}, overrides), 0)
        for name, overrides in MODES.items()
    }
    loops = {}
    for name, training in trainings.items():
        cleanup.enter_context(training.run)
        loops[name] = steps = training.steps()
        first, second = (
            measure.seconds(lambda s=steps: jax.block_until_ready(next(s))) for _ in "12"
        )
        print(f"{name}: compiled in {first:.0f} s, a step in {second:.3f} s", flush=True)
    default = next(iter(MODES))
    loops["the default in a bare loop"] = bare_loop(trainings[default], next(loops[default])[0])
    rates = {name: lambda it=it: tokens_per_second(it) for name, it in loops.items()}
    title = f"A GPT of 30M parameters on {jax.devices()[0].device_kind}"
    measure.report(title, "tokens/s", measure.in_turns(rates, 7), "", "", ">= 0.97")


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        main(Path(scratch), stack)
