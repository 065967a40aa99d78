"""Seconds that the commands take on a run of a million steps, from launch to exit.

The run is made up: rows as wide as the trainer's, a save every thousand steps, and ten attempts of
which nine were killed. Name a folder to keep it there. Exits with 1 if a command is over its limit.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

from jaxresume.checkpoint.facts import Conditions
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import Attempt, RunDirectory

STEPS, ATTEMPTS, SAVE_EVERY, LOST = 1_000_000, 10, 1000, 700
STEP_SECONDS, SPIKE = 0.25, 654_321
ROUNDS = 3


def row(step: int, now: float) -> journal.Line:
    noise = random.Random(step)
    return {
        "step": step,
        "epoch": 0,
        "offset": 256 * (step - 1),
        "examples": 256 * step,
        "batch": f"{noise.getrandbits(64):016x}",
        "records": f"{noise.getrandbits(32):08x}",
        "loss": 2 + 8 * step**-0.2 + noise.gauss(0, 0.05) + 5 * (step == SPIKE),
        "skipped": False,
        "time": round(now, 4),
        "metrics": {name: noise.random() for name in ("accuracy", "gradient_norm", "rate")},
    }


def make_run(path: str) -> None:
    os.makedirs(path)
    run, now, share = RunDirectory(path), time.time() - STEPS * STEP_SECONDS, STEPS // ATTEMPTS
    run.create()
    conditions = Conditions({}, {}, {}, {"devices": 8, "device": "made up"})
    for number in range(1, ATTEMPTS + 1):
        start, now = share * (number - 1), now + 600
        origin = number - 1 or None
        run.begin(Attempt(number, start, origin, now - 90, now, "", STEPS, conditions, [], {}))
        history, saves = (
            journal.JournalWriter(run.history(number)),
            journal.JournalWriter(run.saves(number)),
        )
        for step in range(start + 1, min(start + share + LOST, STEPS) + 1):
            now += STEP_SECONDS
            replayed = {"replay": "identical"} if start and step <= start + LOST else {}
            history.add(row(step, now) | replayed)
            if step % SAVE_EVERY == 0:
                saves.add({"step": step, "pause": 0.1, "seconds": 4, "time": now + 4.1})
        history.close()
        saves.close()
    run.end(ATTEMPTS, "finished", STEPS, "")


def seconds(arguments: list[str]) -> float:
    environment = {key: x for key, x in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    began = time.perf_counter()
    command = [sys.executable, "-m", "jaxresume", *arguments]
    subprocess.run(command, stdout=subprocess.DEVNULL, env=environment, check=True)
    return time.perf_counter() - began


def measure(folder: str) -> bool:
    run = f"{folder}/run"
    make_run(run)
    held = True
    for name, arguments, limit in [
        ("--help", ["--help"], 0.5),
        ("status", ["status", run], 2),
        ("runs", ["runs", run], 3),
        ("report", ["report", run, "--out", f"{folder}/report.html"], 10),
        ("history", ["history", run], 15),
        ("history --json", ["history", run, "--json"], 15),
    ]:
        median = statistics.median(seconds(arguments) for _ in range(ROUNDS))
        print(f"{name:15} {median:6.2f} s  (limit {limit} s)", flush=True)
        held &= median < limit
    return held


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not measure(sys.argv[1] if len(sys.argv) > 1 else scratch))
