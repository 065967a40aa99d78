"""The GPTs that the benchmarks train, named for their steps on two CPU cores or for their state."""

import json
from pathlib import Path
from typing import Any

import numpy as np

SIZES = {
    "50ms": {"layers": 4, "heads": 4, "width": 128, "batch": 12, "length": 64},
    "1ms": {"layers": 1, "heads": 2, "width": 16, "batch": 32, "length": 8},
    # 42M parameters and AdamW's two moments. With so small a batch, the update is most of a step.
    "500MB": {"layers": 4, "heads": 8, "width": 928, "batch": 2, "length": 8},
}
ROWS = 50_000


def config(folder: Path, size: str, rows: int = ROWS, **checkpoint: Any) -> dict[str, Any]:
    """With TensorBoard on, as in the shipped configs."""
    task = dict(SIZES[size])
    batch, length = task.pop("batch"), task.pop("length")
    tokens = folder / f"{size}-{rows}.npy"
    if not tokens.exists():
        np.save(tokens, np.random.default_rng(0).integers(0, 256, (rows, length + 1), np.int32))
    return {
        "run_dir": str(folder / "run"),
        "task": {"name": "gpt", **task},
        "data": {"train": str(tokens), "batch_size": batch, "tail": "carry"},
        "train": {"steps": 10**9},
        "optimizer": {"clip_norm": 1.0},
        "checkpoint": {"every_epochs": None, **checkpoint},
        "log": {"tensorboard": True},
    }


def write(folder: Path, values: dict[str, Any]) -> str:
    (folder / "config.json").write_text(json.dumps(values))
    return str(folder / "config.json")
