"""Steps a second under the trainer, beside the same jitted step with less around it.

Everything is on: digests, the history, TensorBoard, a notice, `on_spike` and `strict`.
"""

import contextlib
import itertools
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpts
import grain
import jax
import measure
import numpy as np

from jaxresume import trainer
from jaxresume.job import prepare


def stock_grain(path: str, size: int, sharding: Any) -> Iterator[Any]:
    """With the options that are fastest for a memory-mapped array, and a prefetch to the device."""
    rows = grain.MapDataset.source(np.asarray(np.load(path, mmap_mode="r")))
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = rows.shuffle(seed=0).repeat().batch(size).to_iter_dataset(options)
    mask = jax.device_put(np.ones(size, bool), sharding)
    placed = batches.map(lambda x: {"tokens": jax.device_put(x, sharding), "example_mask": mask})
    return iter(grain.experimental.ThreadPrefetchIterDataset(placed, prefetch_buffer_size=2))


def compare(size: str, window: float, rounds: int, fed: bool, **checkpoint: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        config = gpts.config(Path(folder), size, **checkpoint)
        config["train"] |= {"notice": f"file:{folder}/notice", "on_spike": {}, "strict": True}
        training = trainer.set_up(prepare(config, ()), 0, on_step=lambda _: None)
        run, ours = cleanup.enter_context(training.run), training.steps()
        data, program = config["data"], training.program
        batches = stock_grain(data["train"], data["batch_size"], program.batch_sharding)
        cleanup.callback(batches.close)
        feed = batches if fed else itertools.cycle(list(itertools.islice(batches, 16)))

        def bare_loop() -> Iterator[Any]:
            state, step = program.initial_state(), program.train_step(run.last_step)
            for batch in feed:
                state, metrics = step(state, batch)
                yield batch, metrics

        def rate(steps: Iterator[Any], count: int) -> float:
            began = time.perf_counter()
            *_, (_, metrics) = itertools.islice(steps, count)
            jax.block_until_ready(metrics)
            return count / (time.perf_counter() - began)

        bare = bare_loop()
        rate(bare, 3)
        count = round(window * rate(bare, 40))
        name = "fed by stock Grain" if fed else "bare loop, batches on the device"
        contenders = {"jaxresume": lambda: rate(ours, count), name: lambda: rate(bare, count)}
        results = measure.in_turns(contenders, rounds)
        saves = Path(folder).glob("run/attempts/1/saves/*")
        return results, sum(file.read_text().count("\n") - 1 for file in saves)


def main(rows: list[str]) -> None:
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    if "50ms" in rows:
        results, _ = compare("50ms", 1, 61, fed=False)
        measure.report("Throughput, steps of about 50 ms", "steps/s", results, ">= 0.98")
    if "1ms" in rows:
        results, _ = compare("1ms", 0.5, 41, fed=True)
        measure.report("Throughput, steps of about 1 ms", "steps/s", results, ">= 1.0")
    if "saving" in rows:
        # The timer also runs while the bare loop has its turn, so a turn has one save or more.
        results, saves = compare("50ms", 9, 7, fed=False, every="10s")
        title = f"Throughput, saving every 10 s ({saves} saves in 8 turns of 9 s)"
        measure.report(title, "steps/s", results, ">= 0.95")


if __name__ == "__main__":
    main(sys.argv[1:] or ["50ms", "1ms", "saving"])
