"""Packing, mixtures and augmentation keep the promise, also on another number of hosts."""

import signal
import sysconfig

import numpy as np
import pytest

from jaxresume.tools.records import records
from tests.support import hosts
from tests.support.configs import write_config
from tests.support.runs import assert_same_run, history

pytestmark = pytest.mark.process

STDLIB = sysconfig.get_path("stdlib")


def packed_mixture(processes, folder):
    texts = {"prose": f"{STDLIB}/LICENSE.txt", "code": f"{STDLIB}/argparse.py"}
    for name, text in texts.items():
        processes.jaxresume("prepare", text, f"--out={folder}/{name}").ends(0)
    train = {name: {"path": f"{folder}/{name}", "weight": len(name)} for name in texts}
    data = {"train": train, "packing": "documents", "sequence_length": 64}
    return {"name": "gpt", "layers": 1, "heads": 2, "width": 16, "dropout": 0.1}, data


def augmented_images(_, folder):
    rng = np.random.default_rng(0)
    np.savez(folder / "a.npz", x=rng.integers(0, 256, (30, 8, 8), "uint8"), y=np.arange(30) % 3)
    return {"name": "resnet", "widths": [4, 8]}, {"train": f"{folder}/a.npz"}


@pytest.mark.parametrize("make", [packed_mixture, augmented_images])
@pytest.mark.full
def test_a_kill_changes_no_bit_and_two_hosts_no_batch(
    processes, loopback_only, tmp_path, run_dir, make
):
    task, data = make(processes, tmp_path)
    settings = {"train": {"steps": 12}, "checkpoint": {"every_steps": 3, "every_epochs": None}}
    values = {"run_dir": str(run_dir), "task": task, "data": {**data, "batch_size": 8}, **settings}
    config = write_config(tmp_path, values)
    processes.train(config, f"run_dir={tmp_path}/baseline").ends(0)
    processes.train(config, faults=[["os.rename", r"/6\.saving$", "SIGKILL"]]).ends(-signal.SIGKILL)
    assert "run again: identical" in processes.train(config).ends(0).err
    assert_same_run(run_dir, tmp_path / "baseline")

    hosts.start(processes, loopback_only, 2, config, f"run_dir={tmp_path}/two").ends(0)
    for row, expected in zip(history(tmp_path / "two"), history(run_dir), strict=True):
        assert row["batch"] == expected["batch"]
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    if make is packed_mixture:
        rows = records(run_dir, 9).rows
        assert {row["source"] for row in rows} == {"prose", "code"}
        assert all(row["documents"] and row["text"] for row in rows)
