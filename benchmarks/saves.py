"""What a save and a restore cost, beside stock Orbax: python saves.py [MEGABYTES:LEAVES]...

jaxresume does not compress and stock Orbax does by default, so it is measured both ways.
"""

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
import managers
import measure
import numpy as np
import orbax.checkpoint as ocp

import jaxresume as jr
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.reading import read
from jaxresume.storage import files

ROUNDS = 15
STOCK = {"stock Orbax, uncompressed": False, "stock Orbax, compressed": True}
# Steps between saves. The loop is held after each save until that is durable.
APART = 4


def make_state(megabytes: int, count: int) -> dict[str, jax.Array]:
    rng, shape = np.random.default_rng(0), (megabytes * 10**6 // 4 // count // 128, 128)
    return {f"w{n}": jax.device_put(rng.random(shape, np.float32)) for n in range(count)}


@jax.jit(donate_argnums=0)
def step(state: Any) -> Any:
    return jax.tree.map(lambda x: x * 0.999, state)


def ours(folder: Path, state: Any) -> Iterator[tuple[float, float]]:
    """For each save: the call with the next step, and the time until it is durable."""
    stream = jr.Stream({"x": np.arange(64)}, batch_size=8)
    options = {"every_steps": APART, "every_epochs": None, "keep_last": None}
    with jr.Run(folder, state, stream, **options) as run:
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


def stock(folder: Path, state: Any, compress: bool) -> Iterator[tuple[float, float]]:
    with managers.manager(folder, compress) as manager:
        for number in itertools.count(1):
            for _ in range(APART - 1):
                state = jax.block_until_ready(step(state))
            began = time.perf_counter()
            manager.save(number, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state)))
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


def saving(folder: Path, megabytes: int, count: int) -> None:
    state, what = make_state(megabytes, count), f"{megabytes} MB in {count} leaves"
    loops = {"jaxresume": ours(folder / "ours", make_state(megabytes, count))}
    for name, compress in STOCK.items():
        loops[name] = stock(folder / name, make_state(megabytes, count), compress)
    durable: dict[str, list[float]] = {name: [] for name in loops}

    def pause(name: str) -> float:
        paused, done = next(loops[name])
        durable[name].append(done)
        return paused * 1000

    def limit() -> float:
        (folder / "plain").unlink(missing_ok=True)
        return measure.seconds(lambda: plain_write(folder / "plain", state))

    with contextlib.ExitStack() as cleanup:
        for loop in loops.values():
            cleanup.callback(loop.close)
        contenders = {name: lambda name=name: pause(name) for name in loops}
        results = measure.in_turns({**contenders, "limit": limit}, ROUNDS)
    times = {name: values[1:] for name, values in durable.items()}
    times["plain write with fsync"] = results.pop("limit")
    measure.report(f"The call and the next step, {what}", "ms", results, "<= 0.5", "<= 0.5")
    if megabytes > 100:
        measure.report(f"Save until durable, {what}", "s", times, "<= 1.0", "<= 1.0")
        restoring(folder, state, what)


def restoring(folder: Path, state: Any, what: str) -> None:
    like = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    saved = max((folder / "ours/checkpoints").iterdir(), key=lambda path: int(path.name))
    path = files.resolve(saved)
    shardings = {name: leaf.sharding for name, leaf in leaves.named(state).items()}
    wanted = ocp.args.Composite(state=managers.restoring(like))
    ways = {"jaxresume, verified": lambda: read.restore(path, read.check(path), like, shardings)}
    with contextlib.ExitStack() as cleanup:
        for name, compress in STOCK.items():
            manager = cleanup.enter_context(managers.manager(folder / name, compress))
            ways[name] = lambda manager=manager: manager.restore(None, args=wanted).state
        timed = {
            name: lambda way=way: measure.seconds(lambda: jax.block_until_ready(way()))
            for name, way in ways.items()
        }
        results = measure.in_turns(timed, ROUNDS)
    measure.report(f"Restore from the page cache, {what}", "s", results, "<= 1.0", "<= 1.0")


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each wait for a stock save.
    for shape in sys.argv[1:] or ("32:450", "512:450", "512:36"):
        with tempfile.TemporaryDirectory() as scratch:
            saving(Path(scratch), *map(int, shape.split(":")))
