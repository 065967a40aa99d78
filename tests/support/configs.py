"""Small real configs, and the data that they read."""

import contextlib
import json
import signal

import numpy as np

import jaxresume as jr


def write_blobs(path, count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, count)
    np.savez(path, x=(rng.normal(size=(count, 6)) + np.eye(3, 6)[y] * 2).astype("float32"), y=y)
    return str(path)


def mlp_config(folder, records=100):
    """Dropout, a warm-up, a decay and a short last batch: 7 steps an epoch, 21 in all."""
    return {
        "run_dir": str(folder / "run"),
        "task": {"name": "mlp", "hidden": [48, 16], "dropout": 0.2},
        "data": {
            "train": write_blobs(folder / "train.npz", records),
            "eval": write_blobs(folder / "eval.npz", 37, seed=1),
            "batch_size": 16,
        },
        "train": {"epochs": 3},
        "optimizer": {"learning_rate": 1e-2, "schedule": "cosine", "warmup_steps": 5},
    }


def write_config(folder, config):
    path = folder / "config.yaml"
    path.write_text(json.dumps(config, indent=1))
    return str(path)


def train_until(step, config, *overrides, **options):
    """Train in this process, and send it a real SIGTERM once `step` has been reported."""

    def on_step(progress):
        if progress.step == step:
            signal.raise_signal(signal.SIGTERM)

    with contextlib.suppress(jr.Preempted):
        jr.train(config, overrides, on_step=on_step, **options)
        raise AssertionError(f"the run ended before it could be stopped at step {step}")
