"""Start either trainer as a process."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import gpts
import psutil

OURS = [sys.executable, "-m", "jaxresume", "train"]
STOCK = [sys.executable, str(Path(__file__).with_name("stock.py"))]

Variables = dict[str, str]


def start(
    command: list[str],
    config: dict[str, Any],
    *,
    variables: Variables | None = None,
    **options: Any,
) -> subprocess.Popen[str]:
    folder = Path(config["run_dir"]).parent
    # Without bytecode files, the imports would take five times as long.
    env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    env["XDG_CACHE_HOME"] = str(folder / "cache")
    env |= variables or {}
    return subprocess.Popen([*command, gpts.write(folder, config)], env=env, text=True, **options)


def until(
    command: list[str], config: dict[str, Any], step: int, variables: Variables | None = None
) -> None:
    config = {**config, "train": {"steps": step}}
    process = start(command, config, variables=variables, stderr=subprocess.PIPE)
    said = process.communicate()[1]
    assert process.returncode == 0, said


def first_step(
    command: list[str], config: dict[str, Any], variables: Variables | None = None
) -> tuple[float, float]:
    """Seconds until the first step is reported, and the megabytes in use by then."""
    began = time.perf_counter()
    with start(command, config, variables=variables, stderr=subprocess.PIPE) as process:
        said = []
        for line in process.stderr or ():
            if line.startswith("step "):
                seconds = time.perf_counter() - began
                memory = psutil.Process(process.pid).memory_info().rss / 1e6
                process.kill()
                return seconds, memory
            said.append(line)
    raise RuntimeError("".join(said))
