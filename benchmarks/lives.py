"""One life of a machine: start either trainer, end it on schedule, and see where its time went."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpts
import launches

from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import RunDirectory

NOTICE_SECONDS = 10.0
_STOCK = [sys.executable, str(Path(__file__).with_name("stock_timed.py"))]
# So many steps after a launch, and after a save, do not count as undisturbed.
_SETTLING_STEPS = 3


@dataclass(frozen=True)
class Step:
    seconds: float  # since the step before it
    saving: bool


@dataclass(frozen=True)
class Life:
    held: float  # from the launch until the process has left or is killed
    until_first_step: float  # until that step has ended; all of the life if none has
    steps: list[Step]  # those after the first
    made: int
    kept: int  # how many of them are in the newest checkpoint

    @property
    def undisturbed(self) -> list[float]:
        return [
            step.seconds
            for index, step in enumerate(self.steps)
            if index >= _SETTLING_STEPS
            and not any(near.saving for near in self.steps[index - _SETTLING_STEPS : index + 1])
        ]

    @property
    def pace(self) -> float | None:
        """The mean of this life's own steps while no save ran, so the machine's drift cancels."""
        return statistics.fmean(self.undisturbed) if len(self.undisturbed) >= 5 else None


class Trainer:
    """One run, and a compilation cache that outlives its machines. Stock's has `every_steps`."""

    def __init__(self, folder: Path, every_steps: int | None = None) -> None:
        self.every_steps = every_steps
        self.name = f"stock, every {every_steps} steps" if every_steps else "jaxresume, every: auto"
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self.run = self._folder / "run"

    def live(self, seconds: float, has_notice: bool = False, last_step: int = 10**9) -> Life:
        """Kill it after `seconds`. The stock script does not hear a notice, and trains on."""
        home, before = Path(tempfile.mkdtemp(dir=self._folder)), self._newest_checkpoint()
        command = _STOCK if self.every_steps else launches.OURS
        command = [*command, gpts.write(home, self._config(home / "notice", last_step))]
        env = self._environment(home)
        with open(home / "out", "w") as out, open(home / "err", "w") as err:
            launched = time.time()
            with subprocess.Popen(command, env=env, stdout=out, stderr=err) as process:
                _wait(process, seconds - NOTICE_SECONDS)
                if has_notice:
                    (home / "notice").touch()
                _wait(process, launched + seconds - time.time())
                code, held = process.poll(), time.time() - launched
                process.kill()
        assert code in (None, 0) or (code == 75 and has_notice), (home / "err").read_text()
        if self.every_steps:
            times, saving, made = self._stock_steps(home / "out")
        else:
            times, saving, made = self._our_steps(launched, was_killed=code is None)
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        kept = self._newest_checkpoint() - before
        steps = list(map(Step, gaps, saving[1:]))
        return Life(held, times[0] - launched if times else held, steps, max(made, kept), kept)

    def _config(self, notice: Path, last_step: int) -> dict[str, Any]:
        checkpoint = {"every_steps": self.every_steps} if self.every_steps else {"every": "auto"}
        train = {"steps": last_step, "notice": f"file:{notice}", "notice_time": NOTICE_SECONDS}
        config = gpts.config(self._folder, "500MB", **checkpoint)
        return {**config, "run_dir": str(self.run), "train": train}

    def _environment(self, home: Path) -> dict[str, str]:
        # Without bytecode files, the imports would take five times as long.
        dropped = ("PYTHONDONTWRITEBYTECODE", "XDG_CACHE_HOME")
        return {
            **{name: value for name, value in os.environ.items() if name not in dropped},
            "HOME": str(home),
            "JAX_COMPILATION_CACHE_DIR": str(self._folder / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }

    def _newest_checkpoint(self) -> int:
        if not self.run.exists():
            return 0
        if self.every_steps:
            return max((int(name) for name in os.listdir(self.run) if name.isdecimal()), default=0)
        return max(RunDirectory(self.run).checkpoints.steps(), default=0)

    def _stock_steps(self, output: Path) -> tuple[list[float], list[bool], int]:
        """When each step ended, whether a save ran beside it, and how many there were."""
        lines = [json.loads(line) for line in output.read_text().split("\n")[:-1]]
        saving = [is_saving or (step - 1) % self.every_steps == 0 for step, _, is_saving in lines]
        return [ended for _, ended, _ in lines], saving, len(lines)

    def _our_steps(self, launched: float, was_killed: bool) -> tuple[list[float], list[bool], int]:
        """The same. A row has the time of its step's dispatch, and is written when it has ended."""
        directory = RunDirectory(self.run)
        attempt = directory.latest()
        if attempt is None or attempt.launched < launched:
            return [], [], 0
        rows = [row["time"] for row in journal.read(directory.history(attempt.number))]
        saves = [
            (save["time"] - save["seconds"] - save["pause"], save["time"])
            for save in journal.read(directory.saves(attempt.number))
        ]
        if was_killed and rows:  # A save that the kill cut short has left no record.
            longest = max((ended - began for began, ended in saves), default=5.0)
            saves.append((rows[-1] - longest, rows[-1]))
        # The second step is dispatched once the first has ended.
        saving = [
            any(began < later and earlier < ended for began, ended in saves)
            for earlier, later in itertools.pairwise(rows)
        ]
        return rows[1:], saving, len(rows)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0.0, seconds))
