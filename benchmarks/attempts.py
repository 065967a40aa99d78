"""What a resume and `status` cost after many attempts: python attempts.py [ATTEMPTS]

Each attempt makes a step, saves it and evaluates it. Every tenth checkpoint is kept.
"""

import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import measure
import numpy as np

import jaxresume as jr
from jaxresume.tools.status import status


def launch(folder: Path, steps: int) -> None:
    stream = jr.Stream({"x": np.arange(64)}, batch_size=8)
    keep = {"keep_every_steps": 10, "keep_best": 1, "eval_every_steps": 1}
    with jr.Run(folder, {"n": 0}, stream, steps=steps, evaluate=evaluate, **keep) as run:
        for _ in run:
            run.state = {"n": run.state["n"] + 1}


def evaluate(state: dict[str, int]) -> dict[str, int]:
    return {"loss": state["n"]}


def processor_seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def main(scratch: Path, most: int) -> None:
    runs = {count: scratch / str(count) for count in (most, most // 10)}
    for count, folder in runs.items():
        for step in range(1, count + 1):
            launch(folder, step)
    ways = {"A resume": launch, "status": lambda folder, _: status(folder)}
    for title, way in ways.items():
        timed = {
            f"{count} attempts": lambda way=way, n=count: processor_seconds(way, runs[n], n)
            for count in runs
        }
        measure.report(f"{title}, in processor time", "s", measure.in_turns(timed, 5), "<= 12")


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1000)
