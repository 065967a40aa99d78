"""What it costs to open each save again before it is committed, as a share of the save.

Both times come from the same save: the check, and all the rest of its time until it is durable.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import measure
import numpy as np

import jaxresume as jr
from jaxresume.checkpoint import draft_check
from jaxresume.run.writer import RunWriter

ROUNDS = 7


@jax.jit(donate_argnums=0)
def step(state: Any) -> Any:
    return jax.tree.map(lambda x: x * 0.999, state)


def make_state(megabytes: int, leaves: int) -> dict[str, jax.Array]:
    rng, shape = np.random.default_rng(0), (megabytes * 10**6 // 4 // leaves // 128, 128)
    return {f"w{n}": jax.device_put(rng.random(shape, np.float32)) for n in range(leaves)}


def two_saves(state: Any) -> tuple[Any, list[tuple[float, float]]]:
    """The new state and, for a first save and a later one, the check's seconds and the rest."""
    check, commit = draft_check.check, RunWriter.commit
    checks: list[float] = []
    saves: list[float] = []

    def timed_check(*arguments: Any, **options: Any) -> None:
        checks.append(measure.seconds(lambda: check(*arguments, **options)))

    def timed_commit(owner: RunWriter, described: Any, pause: float, begun_at: float) -> None:
        commit(owner, described, pause, begun_at)
        saves.append(time.monotonic() - begun_at)

    stream = jr.Stream({"x": np.arange(64)}, batch_size=8)
    draft_check.check, RunWriter.commit = timed_check, timed_commit
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            jr.Run(Path(scratch) / "run", state, stream, steps=2, every_steps=1) as run,
        ):
            for _ in run:
                run.state = jax.block_until_ready(step(run.state))
    finally:
        draft_check.check, RunWriter.commit = check, commit
    return run.state, [(part, whole - part) for part, whole in zip(checks, saves, strict=True)]


def main(megabytes: int) -> None:
    for leaves in (36, 450):
        state, rounds = make_state(megabytes, leaves), []
        for _ in range(ROUNDS + 1):  # The first round warms up.
            state, times = two_saves(state)
            rounds.append(times)
        for number, which in enumerate(["an attempt's first save", "a later save"]):
            checks, rests = zip(*(times[number] for times in rounds[1:]), strict=True)
            results = {"the check": list(checks), "the rest of the save": list(rests)}
            measure.report(f"{megabytes} MB in {leaves} leaves, {which}", "s", results)


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    main(int(sys.argv[1]) if sys.argv[1:] else 512)
