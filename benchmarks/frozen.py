"""A save of a state that is nearly all frozen, as in a LoRA run, with `frozen=` and without.

The step donates the state. Processor time counts every thread, so it includes the digests.
"""

import json
import logging
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jax
import measure
import numpy as np

import jaxresume as jr
from jaxresume.checkpoint.leaves import Tree
from jaxresume.tools.checkpoints import checkpoints

ROUNDS = 3
SAVES = 3  # after the first
LEAVES = 12


@jax.jit(donate_argnums=0)
def step(state: Tree) -> Tree:
    return {**state, "adapters": jax.tree.map(lambda x: x * 0.999, state["adapters"])}


def make_leaves(megabytes: float) -> list[jax.Array]:
    rng, shape = np.random.default_rng(0), (int(megabytes * 10**6) // 4 // LEAVES // 128, 128)
    return [jax.device_put(rng.random(shape, np.float32)) for _ in range(LEAVES)]


def one_run(state: Tree, frozen: list[str]) -> tuple[Tree, dict[str, float]]:
    """The new state, and what the saves took. Each is committed before the next begins."""
    stream, marks = jr.Stream({"x": np.arange(64)}, batch_size=8), [time.process_time()]
    lost, since = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        with jr.Run(folder, state, stream, steps=SAVES + 2, every_steps=1, frozen=frozen) as run:
            for _ in run:
                run.state = jax.block_until_ready(step(run.state))
                lost.append(time.perf_counter() - since)
                if run.step > 1:
                    while not (folder / f"checkpoints/{run.step - 1}").exists():
                        time.sleep(0.02)
                    marks.append(time.process_time())
                since = time.perf_counter()
        lines = (folder / "attempts/1/saves/0.jsonl").read_text().splitlines()[2 : 2 + SAVES]
        return run.state, {
            "a later save: the loop's pause, s": np.median([json.loads(x)["pause"] for x in lines]),
            "a later save: its call and the next step, s": np.median(lost[2:]),
            "a later save: processor time, s": np.median(np.diff(marks[1:])),
            "a later save: size, MB": (checkpoints(folder)[-1].bytes or 0) / 1e6,
            "up to the first checkpoint: processor time, s": marks[1] - marks[0],
        }


def main(megabytes: int) -> None:
    state = {"base": make_leaves(megabytes), "adapters": make_leaves(megabytes / 100)}
    results: defaultdict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(ROUNDS + 1):  # The first round warms up.
        for name, frozen in (("frozen", ["base"]), ("whole checkpoints", [])):
            state, figures = one_run(state, frozen)
            for what, value in figures.items() if number else ():
                results[what][name].append(value)
    for what, values in results.items():
        title, _, unit = what.rpartition(", ")
        measure.report(f"{megabytes} MB frozen and 1% trained, {title}", unit, values)


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    main(int(sys.argv[1]) if sys.argv[1:] else 512)
