"""Records a second from a memory-mapped array of 1024-token rows, in batches of 256."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import numpy as np

import jaxresume as jr

ROWS, TOKENS, BATCH = 100_000, 1024, 256
ROUNDS, SECONDS = 7, 0.7


def stock_grain(path: Path) -> Iterator[Any]:
    dataset = grain.MapDataset.source(np.load(path, mmap_mode="r")).shuffle(seed=0).repeat()
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(dataset.batch(BATCH).to_iter_dataset(options))


def bare_gather(path: Path) -> Iterator[Any]:
    rows, rng = np.asarray(np.load(path, mmap_mode="r")), np.random.default_rng(0)
    while True:
        order = rng.permutation(ROWS)
        for start in range(0, ROWS - BATCH, BATCH):
            yield rows[order[start : start + BATCH]]


def records_per_second(batches: Iterator[Any]) -> float:
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SECONDS:
        next(batches)
        count += BATCH
    return count / elapsed


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tokens.npy"
        np.save(path, np.random.default_rng(0).integers(0, 50257, (ROWS, TOKENS), np.uint16))
        contenders = {
            "stock Grain, num_threads=0": stock_grain(path),
            "jaxresume.Stream": iter(jr.Stream(path, batch_size=BATCH)),
            "bare NumPy gather": bare_gather(path),
        }
        rounds = [
            {name: records_per_second(batches) for name, batches in contenders.items()}
            for _ in range(ROUNDS + 1)
        ][1:]
    stock = statistics.median(rates["stock Grain, num_threads=0"] for rates in rounds)
    for name in contenders:
        rates = [one[name] for one in rounds]
        median = statistics.median(rates)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{name:28}{median:12,.0f} records/s  {median / stock:5.1f} x  ({spread})")


if __name__ == "__main__":
    main()
