"""One mode of `gpu.py`: train a config for a few steps, and write how fast that went."""

import argparse
import itertools
import json
import logging
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import measure

from jaxresume.job import prepare
from jaxresume.run.tracking.speed import peak_flops
from jaxresume.trainer import Training, set_up

ROUNDS, STEPS = 7, 5

Steps = Iterator[dict[str, jax.Array]]


def bare_loop(training: Training) -> Steps:
    """The same step on one batch, with nothing recorded."""
    run = training.run
    batch, step = next(iter(run)), training.program.train_step(run.last_step)
    while True:
        run.state, metrics = step(run.state, batch)
        yield metrics


def take(steps: Steps, count: int) -> None:
    *_, last = itertools.islice(steps, count)
    if last["skipped"]:
        raise SystemExit("The loss or its gradient is not finite.")


def main(result: Path, config: str, overrides: list[str], bare: bool) -> None:
    began = time.monotonic()
    job = prepare(config, [*overrides, "eval.every_steps=null"])
    training, device = set_up(job, began), jax.devices()[0]
    print(f"  compiling for {device.device_kind}, with JAX {jax.__version__}")
    with training.run:
        steps = bare_loop(training) if bare else (metrics for _, metrics in training.steps())
        take(steps, 2)
        print(f"  two steps were made after {time.monotonic() - began:.0f} s")
        times = [measure.seconds(lambda: take(steps, STEPS)) for _ in range(ROUNDS)]
    if memory := device.memory_stats():
        print(f"  at most {memory['peak_bytes_in_use'] / 2**30:.1f} GiB were in use")
    examples = [STEPS * job.config.data.batch_size / seconds for seconds in times]
    peak = job.config.log.peak_flops or peak_flops(device.device_kind)
    measured = {
        "tokens_per_second": [rate * job.task.tokens_per_example for rate in examples],
        "mfu": peak and 3 * job.task.flops_per_example * statistics.median(examples) / peak,
    }
    result.write_text(json.dumps(measured))


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--bare", action="store_true")
    main(**vars(parser.parse_intermixed_args()))
