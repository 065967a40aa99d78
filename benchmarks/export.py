"""Time and peak memory of `jaxresume restore` on a 2 GB checkpoint. Needs 5 GB in TMPDIR."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOTAL_BYTES = 2 * 2**30
IMPORTS = "import jaxresume.cli.main, jaxresume.tools.export"


def write_run(folder: str, leaves: int) -> None:
    import jax.numpy as jnp
    import numpy as np

    import jaxresume as jr

    rng, shape = np.random.default_rng(0), (TOTAL_BYTES // leaves // 4 // 4096, 4096)
    state = {"params": [rng.random(shape, np.float32) for _ in range(leaves)], "step": jnp.int32(0)}
    with jr.Run(folder, state, jr.Stream({"x": np.arange(1)}, batch_size=1), steps=1) as run:
        for _ in run:
            run.state = {**run.state, "step": run.state["step"] + 1}


def measure(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak resident megabytes of a Python process."""
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{arguments} ended with {child.returncode}")
    return time.perf_counter() - began, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    ) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=4, help="how many equal leaves")
    parser.add_argument("--write", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write_run(options.write, options.leaves)
        return
    with tempfile.TemporaryDirectory() as folder:
        run, outs = Path(folder) / "run", Path(folder) / "out"
        # In a process of its own, since a child's peak starts at its parent's.
        measure(__file__, "--write", run, "--leaves", options.leaves)
        seconds, imports = measure("-c", IMPORTS)
        print(f"{options.leaves} leaves of {TOTAL_BYTES / options.leaves / 1e6:.0f} MB")
        print(f"{'imports':32}{seconds:6.1f} s {imports:6.0f} MB")
        for how in ("w.safetensors", "w.safetensors --dtype bfloat16", "w.npz", "orbax"):
            name, *flags = how.split()
            seconds, peak = measure("-m", "jaxresume", "restore", run, "--out", outs / name, *flags)
            print(f"{how:32}{seconds:6.1f} s {peak - imports:6.0f} MB above the imports")
            shutil.rmtree(outs)


if __name__ == "__main__":
    main()
