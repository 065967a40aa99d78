"""Pipelines for the loop in loops.py, and a task that brings one."""

import os

import grain
import jax
import numpy as np
import optax

import jaxresume as jr
from jaxresume.tools.drill.reading import digests
from tests.support.task import Net

ONE_THREAD = grain.ReadOptions(num_threads=0)


def with_mask(ids):
    return {"id": np.asarray(ids), "example_mask": np.ones(len(ids), bool)}


def records(size=40):
    return grain.MapDataset.range(size).seed(1).shuffle()


def grain_pipeline(size=40, batch_size=4):
    return records(size).batch(batch_size).map(with_mask)


class Counting:
    """It holds its own position, and changes its state and its batch in place."""

    def __init__(self, batches=10, rows=4, first=0, before=lambda number: None):
        self.batches, self.first, self.before = batches, first, before
        self.state, self.buffer = {"given": [0]}, np.zeros(rows, np.int32)

    def __iter__(self):
        while (number := self.state["given"][0]) < self.batches:
            self.before(number + 1)
            self.buffer[:] = self.first + number * len(self.buffer) + np.arange(len(self.buffer))
            self.state["given"][0] += 1
            yield with_mask(self.buffer)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Forgetful(Counting):
    def load_state_dict(self, state):
        self.state = {"given": [0]}


def assert_resumes_at_every_step(build, batches):
    """A new pipeline takes over from the stored state: once at any step, and at all of them."""
    expected = list(digests(lambda: grain.MapDataset.source(batches), []))
    steps = range(1, len(batches) + 1)
    for stops in ([], *([step] for step in steps), steps):
        assert list(digests(build, stops)) == expected, stops


def _record(number):
    x = np.random.default_rng(number).normal(size=6).astype("float32")
    return {"x": x, "y": np.int32(x[:3].argmax())}


def make_task(kind: str = "grain", size: int = 100, rows: int = 8, workers: int = 0):
    """`kind` is "grain", "map", "tuples", "unseeded" or "forgetful"."""

    def loss(model, batch, rngs):
        x, y = batch if kind == "tuples" else (batch["x"], batch["y"])
        return jr.Loss(optax.softmax_cross_entropy_with_integer_labels(model(x), y))

    own = slice(jax.process_index(), None, jax.process_count())
    train = grain.MapDataset.range(size)[own].seed(1).shuffle().map(_record)
    held_out = grain.MapDataset.range(1000, 1022)[own].map(_record).batch(rows)
    if kind == "map":
        train = train.batch(rows)
    else:
        train = train.to_iter_dataset(ONE_THREAD).filter(lambda x: x["x"][5] < 1.5).batch(rows)
    if kind == "tuples":
        train, held_out = (ds.map(lambda b: (b["x"], b["y"])) for ds in (train, held_out))
    if kind == "unseeded":
        train = train.map(lambda b: {**b, "x": b["x"] + np.float32(os.getpid())})
    if kind == "forgetful":
        count = iter(range(10**6))
        train = train.map(lambda b: {**b, "x": b["x"] + np.float32(next(count))})
    if workers:
        train = train.mp_prefetch(grain.MultiprocessingOptions(workers))
    return jr.Task(model=lambda rngs: Net(rngs, 4), loss=loss, train=train, eval=held_out)


def task_config(run_dir, **task):
    return {
        "run_dir": str(run_dir),
        "task": {"name": "tests.support.pipelines:make_task", **task},
        "data": {"batch_size": 8},
        "train": {"epochs": 1},
        "checkpoint": {"every_steps": 4},
    }
