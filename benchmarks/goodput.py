"""Useful time over wall time, under one seeded schedule of preemptions.

Half of them send SIGTERM three seconds before the SIGKILL. The useful time is the steps in the last
checkpoint, at the pace of an undisturbed run.
"""

import contextlib
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gpts
import launches

from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History

PREEMPTIONS, GRACE = 6, 3.0
CONTENDERS = {
    "jaxresume, every 4s": (launches.OURS, {"every": "4s"}),
    **{f"stock, every {n} steps": (launches.STOCK, {"every_steps": n}) for n in (20, 60, 180)},
}


def live(command: list[str], config: dict[str, Any], seconds: float, warned: bool) -> None:
    with launches.start(command, config, stderr=subprocess.DEVNULL) as process:
        time.sleep(seconds - GRACE)
        assert process.poll() is None, f"it ended with {process.returncode}"
        if warned:
            process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        process.kill()


def main(folder: Path) -> None:
    chance = random.Random(0)
    lives = [chance.uniform(10, 20) for _ in range(PREEMPTIONS)]
    for name, command in (("ours", launches.OURS), ("stock", launches.STOCK)):
        # Each starts with a warm compilation cache, for a new run and for a resumed one.
        config = gpts.config(folder, "50ms", every_steps=100) | {"run_dir": str(folder / name)}
        launches.until(command, config, 100)
        launches.first_step(command, config)
    times = [row.time for row in History(RunDirectory(folder / "ours"), 1).rows(10)]
    pace = (times[-1] - times[0]) / (len(times) - 1)

    for number, seconds in enumerate(lives):  # Life by life, so that the machine's mood is shared.
        for name, (command, checkpoint) in CONTENDERS.items():
            config = gpts.config(folder, "50ms", **checkpoint) | {"run_dir": str(folder / name)}
            live(command, config, seconds, warned=number % 2 == 1)

    print(f"\nGoodput over {sum(lives):.0f} s, {PREEMPTIONS} preemptions, steps of {pace:.3f} s")
    for name, (command, _) in CONTENDERS.items():
        saved = os.listdir(folder / name / ("checkpoints" if command is launches.OURS else ""))
        steps = max((int(step) for step in saved if step.isdecimal()), default=0)
        print(f"  {name:34}{steps * pace / sum(lives):.2f} ({steps} steps)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
