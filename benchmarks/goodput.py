"""Useful time over wall time, under one seeded schedule of preemptions.

Half of them send SIGTERM three seconds before the SIGKILL. The useful time is the steps in the last
checkpoint, at the pace of an undisturbed run.
"""

import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gpts
import launches

from jaxresume.run.attempts import RunDirectory
from jaxresume.run.history import History

PREEMPTIONS, GRACE = 6, 3.0
STOCK_EVERY = (10, 40, 160)


def saved_steps(command: list[str], config: dict[str, Any], lives: list[float]) -> int:
    run = Path(config["run_dir"])
    launches.until(command, config, 2)  # Each starts with a warm compilation cache.
    launches.first_step(command, config)
    shutil.rmtree(run)
    for number, life in enumerate(lives):
        with launches.start(command, config, stderr=subprocess.DEVNULL) as process:
            time.sleep(life - GRACE)
            assert process.poll() is None, f"it ended with {process.returncode}"
            if number % 2:
                process.terminate()
            time.sleep(GRACE)
            process.kill()
    names = os.listdir(run / "checkpoints" if command is launches.OURS else run)
    shutil.rmtree(run)
    return max((int(name) for name in names if name.isdecimal()), default=0)


def main(folder: Path) -> None:
    chance = random.Random(0)
    lives = [chance.uniform(12, 28) for _ in range(PREEMPTIONS)]
    launches.until(launches.OURS, gpts.config(folder, "50ms"), 220)
    times = [row["time"] for row in History(RunDirectory(folder / "run")).rows(20)]
    pace = (times[-1] - times[0]) / (len(times) - 1)
    shutil.rmtree(folder / "run")
    print(
        f"\nGoodput over {sum(lives):.0f} s with {PREEMPTIONS} preemptions; steps of {pace:.3f} s"
    )
    contenders = {"jaxresume, every 2s": (launches.OURS, {"every": "2s"})}
    contenders |= {
        f"stock, every {n} steps": (launches.STOCK, {"every_steps": n}) for n in STOCK_EVERY
    }
    for name, (command, checkpoint) in contenders.items():
        steps = saved_steps(command, gpts.config(folder, "50ms", **checkpoint), lives)
        print(f"  {name:34}{steps * pace / sum(lives):.2f} ({steps} steps)", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
