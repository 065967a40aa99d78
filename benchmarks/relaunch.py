"""From launch to the first step: python relaunch.py [--large | --long]

--large has a state of 500 MB, and each launch is on a new machine. --long has 100,000 steps behind
it, and is also held against a run with a tenth of that past. By default both are measured.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import gpts
import launches
import measure

from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History

STEPS, ROUNDS = 100_000, 9


def large_state(folder: Path) -> None:
    """Each has an empty home, and a warm compilation cache in its run's directory."""
    commands = {"jaxresume": launches.OURS, "stock Grain and Orbax": launches.STOCK}
    runs = {name: folder / name.split()[0] for name in commands}

    def config(name: str, every: int) -> dict[str, Any]:
        return {**gpts.config(folder, "500MB", every_steps=every), "run_dir": str(runs[name])}

    def new_machine(name: str) -> launches.Variables:
        home, cache = tempfile.mkdtemp(dir=folder), str(runs[name] / "compilation-cache")
        return {"HOME": home, "XDG_CACHE_HOME": home, "JAX_COMPILATION_CACHE_DIR": cache}

    def relaunch(name: str) -> float:
        return launches.first_step(commands[name], config(name, 1000), new_machine(name))[0]

    for name, command in commands.items():
        launches.until(command, config(name, 2), 2, new_machine(name))
    results = measure.in_turns({name: lambda name=name: relaunch(name) for name in runs}, 7)
    measure.report("Relaunch to the first step, a state of 500 MB", "s", results, "<= 0.8")


def long_past(folder: Path) -> None:
    def config(name: str, rows: int = 10 * gpts.ROWS, every: int = 1000) -> dict[str, Any]:
        values = gpts.config(folder, "1ms", rows, every_steps=every, keep_last=None)
        return {**values, "run_dir": str(folder / name)}

    runs = {"long": config("long"), "short": config("short", gpts.ROWS), "stock": config("stock")}
    launches.until(launches.OURS, runs["long"], STEPS)
    launches.until(launches.OURS, runs["short"], STEPS // 10)
    launches.until(launches.STOCK, runs["stock"], 1000)  # It keeps no history.
    memory: dict[str, list[float]] = {name: [] for name in runs}

    def relaunch(name: str) -> float:
        command = launches.STOCK if name == "stock" else launches.OURS
        seconds, megabytes = launches.first_step(command, runs[name])
        memory[name].append(megabytes)
        return seconds

    rows = History(RunDirectory(folder / "long"), attempt=1).rows()
    times = [row.time for row in rows if row.step % 1000 == 0]
    paces = [later - earlier for earlier, later in itertools.pairwise(times)]
    results = measure.in_turns({name: lambda name=name: relaunch(name) for name in runs}, ROUNDS)

    pair = {"jaxresume": results["long"], "stock Grain and Orbax": results["stock"]}
    measure.report(f"Relaunch to the first step, after {STEPS:,} steps", "s", pair, "<= 1.1")
    names = {"long": "500,000 records, 100 checkpoints", "short": "a tenth of each"}
    for title, unit, values in (("time", "s", results), ("memory", "MB", memory)):
        pair = {names[name]: values[name][-ROUNDS:] for name in names}
        measure.report(
            f"Relaunch, {title}: ten times the records, steps and checkpoints", unit, pair
        )
    pair = {"the run's last tenth": paces[-9:], "its first tenth": paces[:9]}
    measure.report("A step, over one run of 100,000", "ms", pair)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parts = {"--large": large_state, "--long": long_past}
    for flag, part in parts.items():
        parser.add_argument(flag, dest="parts", action="append_const", const=part)
    for part in parser.parse_args().parts or parts.values():
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
