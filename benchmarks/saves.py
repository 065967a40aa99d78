"""What a save and a restore cost, for a state of 450 leaves, beside stock Orbax."""

import contextlib
import itertools
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import measure
import numpy as np
import orbax.checkpoint as ocp

import jaxresume as jr
from jaxresume.checkpoint import leaves, read
from jaxresume.storage import files

LEAVES, ROUNDS = 450, 15
# Steps between saves. The loop is held after each save until that is durable.
APART = 4


def make_state(megabytes: int) -> dict[str, jax.Array]:
    rng, shape = np.random.default_rng(0), (megabytes * 10**6 // 4 // LEAVES // 128, 128)
    return {f"w{n}": jax.device_put(rng.random(shape, np.float32)) for n in range(LEAVES)}


@jax.jit(donate_argnums=0)
def step(state: Any) -> Any:
    return jax.tree.map(lambda x: x * 0.999, state)


def ours(folder: Path, megabytes: int) -> Iterator[tuple[float, float]]:
    """For each save: the call with the next step, and the time until it is durable."""
    stream = jr.Stream({"x": np.arange(64)}, batch_size=8)
    options = {"every_steps": APART, "every_epochs": None, "keep_last": None}
    with jr.Run(folder, make_state(megabytes), stream, **options) as run:
        began = 0.0
        for _ in run:
            run.state = jax.block_until_ready(step(run.state))
            run.log(loss=run.state["w0"][0, 0])
            if run.step % APART == 1 and run.step > 1:
                pause, saved = time.perf_counter() - began, folder / f"checkpoints/{run.step - 1}"
                while not saved.exists():
                    time.sleep(0.002)
                durable = time.perf_counter() - began
                shutil.rmtree(folder / f"checkpoints/{run.step - 1 - APART}", ignore_errors=True)
                yield pause, durable
            began = time.perf_counter()


def stock(folder: Path, megabytes: int) -> Iterator[tuple[float, float]]:
    state = make_state(megabytes)
    with ocp.CheckpointManager(folder) as manager:
        for number in itertools.count(1):
            for _ in range(APART - 1):
                state = jax.block_until_ready(step(state))
            began = time.perf_counter()
            manager.save(number, args=ocp.args.StandardSave(state))
            state = jax.block_until_ready(step(state))
            pause = time.perf_counter() - began
            manager.wait_until_finished()
            done = time.perf_counter() - began
            if number > 1:
                manager.delete(number - 1)
            yield pause, done


def plain_write(file: Path, state: Any) -> None:
    with open(file, "wb") as out:
        for leaf in state.values():
            out.write(np.asarray(leaf).data)
        out.flush()
        os.fsync(out.fileno())


def saving(folder: Path, megabytes: int) -> None:
    durable: dict[str, list[float]] = {"jaxresume": [], "stock Orbax": []}
    loops = dict(
        zip(durable, (ours(folder / "a", megabytes), stock(folder / "b", megabytes)), strict=True)
    )
    state = make_state(megabytes)

    def pause(name: str) -> float:
        paused, done = next(loops[name])
        durable[name].append(done)
        return paused * 1000

    def limit() -> float:
        (folder / "plain").unlink(missing_ok=True)
        return measure.seconds(lambda: plain_write(folder / "plain", state))

    with contextlib.closing(loops["jaxresume"]), contextlib.closing(loops["stock Orbax"]):
        contenders = {name: lambda name=name: pause(name) for name in loops}
        results = measure.in_turns({**contenders, "limit": limit}, ROUNDS)
    times = {name: values[1:] for name, values in durable.items()}
    times["plain write with fsync"] = results.pop("limit")
    measure.report(f"The call and the next step, {megabytes} MB", "ms", results, "<= 0.5")
    if megabytes > 100:
        measure.report(f"Save until durable, {megabytes} MB", "s", times, "<= 1.0")
        restoring(folder, state, megabytes)


def restoring(folder: Path, state: Any, megabytes: int) -> None:
    like = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    saved = max((folder / "a/checkpoints").iterdir(), key=lambda path: int(path.name))
    path = files.resolve(saved)
    shardings = {name: leaf.sharding for name, leaf in leaves.named(state).items()}
    with ocp.CheckpointManager(folder / "b") as manager:
        ways = {
            "jaxresume, verified": lambda: read.restore(path, read.check(path), like, shardings),
            "stock Orbax, unverified": lambda: manager.restore(
                None, args=ocp.args.StandardRestore(like)
            ),
        }
        timed = {
            name: lambda way=way: measure.seconds(lambda: jax.block_until_ready(way()))
            for name, way in ways.items()
        }
        results = measure.in_turns(timed, ROUNDS)
    measure.report(f"Restore from the page cache, {megabytes} MB", "s", results, "<= 1.0")


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    logging.getLogger("absl").disabled = True
    for size in map(int, sys.argv[1:] or (32, 512)):
        with tempfile.TemporaryDirectory() as scratch:
            saving(Path(scratch), size)
