"""Write two runs of `gpt` that were cut short: python released_runs.py FOLDER

Version 0.1.0 wrote tests/fixtures/gpt-0.1 with this. `saved` died two steps after checkpoint 3, and
`unsaved` before its first checkpoint. `baseline` is the same run without an interruption.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np

import jaxresume as jr
from jaxresume.tools.history import history

CONFIG = {
    "run_dir": "saved",
    "task": {"name": "gpt", "layers": 1, "heads": 2, "width": 8, "dropout": 0.1},
    "data": {"train": "packed.npz", "batch_size": 4},
    "train": {"steps": 8},
    "optimizer": {"learning_rate": 0.01},
    "checkpoint": {"every_steps": 3, "every_epochs": None},
}


def die_at(last, run):
    with contextlib.suppress(ZeroDivisionError):
        jr.train(CONFIG, [f"run_dir={run}"], on_step=lambda at: 1 / (at.step - last))


def main():
    rng = np.random.default_rng(0)
    np.savez_compressed(
        "packed.npz",
        tokens=rng.integers(0, 20, (16, 13), "uint8"),
        segments=np.tile(np.uint8([1] * 5 + [2] * 7 + [0]), (16, 1)),
        positions=np.tile(np.uint8([*range(5), *range(7), 0]), (16, 1)),
        loss_mask=rng.integers(0, 2, (16, 13), "uint8"),  # That version made no use of it.
    )
    Path("config.json").write_text(json.dumps(CONFIG, indent=1))
    sample = jr.train(CONFIG, ["run_dir=baseline", "eval.prompt=abc"]).sample
    expected = {"history": list(history("baseline")), "sample": sample}
    Path("expected.json").write_text(json.dumps(expected))
    die_at(4, "saved")
    die_at(1, "unsaved")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    main()
