"""Records a second from a memory-mapped array of 1024-token rows, in batches of 256."""

import importlib.util
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import measure
import numpy as np

import jaxresume as jr

ROWS, TOKENS, BATCH = 100_000, 1024, 256
ROUNDS, SECONDS = 11, 0.5


def stock_grain(path: Path) -> Iterator[Any]:
    dataset = grain.MapDataset.source(np.load(path, mmap_mode="r")).shuffle(seed=0).repeat()
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(dataset.batch(BATCH).to_iter_dataset(options))


def grain_by_batch(path: Path) -> Iterator[Any]:
    """Grain at its fastest: it shuffles and batches only numbers, and one gather reads a batch."""
    rows = np.asarray(np.load(path, mmap_mode="r"))
    numbers = grain.MapDataset.range(ROWS).shuffle(seed=0).repeat().batch(BATCH, batch_fn=np.array)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(numbers.map(rows.__getitem__).to_iter_dataset(options))


class Rows:
    def __init__(self, path: Path) -> None:
        self.rows = np.asarray(np.load(path, mmap_mode="r"))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, numbers: list[int]) -> Any:
        return self.rows[numbers]


def stateful_loader(path: Path) -> Iterator[Any]:
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Rows(path), BATCH, shuffle=True, collate_fn=torch.from_numpy)
    while True:
        yield from loader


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


def first_batch(path: Path, example: int) -> float:
    began = time.perf_counter()
    batches = iter(jr.Stream(path, batch_size=BATCH, prefetch=0))
    epoch, offset = divmod(example, ROWS)
    batches.set_state({"format": 1, "epoch": epoch, "offset": offset, "examples": example})
    next(batches)
    return (time.perf_counter() - began) * 1000


def peak_of_first_batch(path: Path, example: int) -> float:
    tracemalloc.start()
    first_batch(path, example)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main(path: Path) -> None:
    np.save(path, np.random.default_rng(0).integers(0, 50257, (ROWS, TOKENS), np.uint16))
    sources = {
        "jaxresume.Stream": iter(jr.Stream(path, batch_size=BATCH)),
        "stock Grain, num_threads=0": stock_grain(path),
        "stock Grain, one gather a batch": grain_by_batch(path),
        "bare NumPy gather": bare_gather(path),
    }
    if importlib.util.find_spec("torchdata"):
        sources["StatefulDataLoader, batched reads"] = stateful_loader(path)
    else:
        print("torchdata is not installed, so it is left out.")
    rates = {name: lambda it=it: records_per_second(it) for name, it in sources.items()}
    results = measure.in_turns(rates, ROUNDS)
    measure.report("Stream", "records/s", results, ">= 20", "", ">= 0.5", ">= 1.0")

    places = {"at example 10^9": 10**9 + 777, "at example 0": 0}
    times = {name: lambda at=at: first_batch(path, at) for name, at in places.items()}
    measure.report("First batch after a resume", "ms", measure.in_turns(times, 51), "<= 1.2")
    peaks = {name: lambda at=at: peak_of_first_batch(path, at) for name, at in places.items()}
    measure.report("Its peak of allocated memory", "MB", measure.in_turns(peaks, 5))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "tokens.npy")
