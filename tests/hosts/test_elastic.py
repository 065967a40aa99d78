"""The same run on any number of hosts."""

import json
import signal

import numpy as np
import pytest

import jaxresume as jr
from tests.support import hosts
from tests.support.runs import ROOT, assert_same_run, history, lines, saves, steps

pytestmark = pytest.mark.process

KILLED = -signal.SIGKILL
FIXED = (
    f"task={{name: '{ROOT}/tests/support/task.py:make_task'}}",
    "train.fixed_reduction=true",
    "train.microbatch_size=2",
    "optimizer.clip_norm=0.5",
)


def through_three_shapes(start, train, run_dir, *overrides):
    first = start(2, *overrides, each={1: {"faults": [["step", 2, "SIGTERM"]]}}).ends(75)
    assert steps(run_dir) == [len(history(run_dir))] == [3]
    assert first[1].err == ""
    train(*overrides, devices=4, faults=[["os.rename", r"/14\.saving$", "SIGKILL"]]).ends(KILLED)
    return start(4, *overrides).ends(0)[0].err


def test_two_hosts_then_four_devices_then_four_hosts_read_the_same_batches(
    job, start, train, run_dir
):
    err = through_three_shapes(start, train, run_dir)
    assert "resuming from step 10: epoch 1, example 48 of 100, on 4 x cpu on 4 hosts" in err
    assert "run again: the same batches" in err
    for row, expected in zip(history(run_dir), history(job.baseline), strict=True):
        assert (row["batch"], row["examples"]) == (expected["batch"], expected["examples"])
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert row.get("eval", {}) == pytest.approx(expected.get("eval", {}), rel=1e-4)
    cursors = [run / "checkpoints/20/data/data.json" for run in (run_dir, job.baseline)]
    assert cursors[0].read_text() == cursors[1].read_text()


@pytest.mark.full
def test_under_fixed_reduction_every_bit_is_the_same_too(start, train, run_dir, tmp_path):
    train(*FIXED, f"run_dir={tmp_path}/baseline").ends(0)
    err = through_three_shapes(start, train, run_dir, *FIXED)
    assert "run again: identical" in err
    assert "Rounding" not in err
    assert_same_run(run_dir, tmp_path / "baseline")


@pytest.mark.full
def test_fsdp_resumes_bit_for_bit_and_restores_into_another_mesh(start, train, run_dir, tmp_path):
    fsdp = ("mesh.fsdp=-1", "train.microbatch_size=8")
    start(2, *fsdp, f"run_dir={tmp_path}/baseline", devices=2).ends(0)
    start(2, *fsdp, devices=2, faults=[["step", 14, "SIGKILL"]]).ends(KILLED, 75, -signal.SIGABRT)
    assert "run again: identical" in start(2, *fsdp, devices=2).ends(0)[0].err
    assert_same_run(run_dir, tmp_path / "baseline")
    leaves = json.loads((run_dir / "checkpoints/21/manifest.json").read_text())["leaves"]
    assert leaves["params/layers/0/kernel"]["spec"] == [None, "fsdp"]
    assert "already finished" in train(*fsdp, "mesh.data=4", devices=8).ends(0).err


@pytest.mark.full
def test_an_own_loop_on_two_axes_resumes_bit_for_bit(processes, loopback_only, tmp_path, run_dir):
    def run(count, directory, die_at=0):
        arguments = (count, "tests.hosts.own_loop", directory, die_at)
        return hosts.start_script(processes, loopback_only, *arguments, devices=4 // count)

    run(2, tmp_path / "baseline").ends(0)
    run(2, run_dir, die_at=11).ends(KILLED, 75, -signal.SIGABRT)
    reports = [json.loads(host.out.splitlines()[-1]) for host in run(2, run_dir).ends(0)]
    assert_same_run(run_dir, tmp_path / "baseline")
    assert [report["held"] for report in reports] == [[[4, 16], [4, 16]]] * 2

    run(1, tmp_path / "alone").ends(0)
    assert (
        len({tuple(row["batch"] for row in history(r)) for r in (run_dir, tmp_path / "alone")}) == 1
    )
    whole = next(iter(jr.Stream({"y": np.arange(400) // 100}, batch_size=64)))["y"].tolist()
    assert reports[0]["labels"] + reports[1]["labels"] == whole
    assert set(reports[0]["labels"]) == set(reports[1]["labels"]) == {0, 1, 2, 3}


READS = """
import numpy as np, jaxresume as jr, sys
from tests.support.task import make_task as base

def make_task():
    def transform(record, _):
        print("read", record["id"], file=sys.stdout, flush=True)
        return record
    data = {"id": np.arange(21), "x": np.ones((21, 6), "float32"), "y": np.zeros(21, int)}
    return jr.Task(base().model, base().loss, train=data, transform=transform)
"""


@pytest.mark.full
def test_another_global_batch_on_other_hosts_loses_and_repeats_no_example(
    start, train, run_dir, tmp_path
):
    (tmp_path / "reads.py").write_text(READS)
    task = (f"task={{name: '{tmp_path}/reads.py:make_task'}}", "data.train=null", "train.epochs=2")
    train(*task, "data.batch_size=4", faults=[["step", 2, "SIGTERM"]]).ends(75)
    # Larger than the dataset, which two hosts do not divide either.
    both = start(2, *task, "data.batch_size=24", "--allow-change=data.batch_size").ends(0)
    assert [(row["epoch"], row["examples"]) for row in history(run_dir)] == [
        (0, 4),
        (0, 8),
        (0, 21),
        (1, 42),
    ]
    order = jr.IndexSampler(21).indices(0, np.arange(21)).tolist()
    read = [
        [int(line[5:]) for line in host.out.splitlines() if line[:5] == "read "] for host in both
    ]
    assert read[0][:12] + read[1][:12] == order[8:] + order[:11]
    # Once, each host also reads the first record of every host, to compare their shapes.
    assert read[0][12:14] == read[1][12:14] == [order[8], order[20]]
    assert len(read[0][14:]) % 12 == len(read[1][14:]) % 12 == 0
    assert saves(run_dir) == [2, 3, 4] == [line["step"] for line in lines(run_dir, "saves")]


@pytest.mark.full
def test_fixed_reduction_holds_for_a_transformer_on_up_to_eight_devices(
    processes, loopback_only, tmp_path
):
    options = ["train={steps: 4, fixed_reduction: true, microbatch_size: 2}", "eval=null"]
    options += ["task.dropout=0.1", "data.sequence_length=128", "data.eval=${stdlib}/this.py"]
    shapes = [(1, 1), (1, 2), (1, 8), (2, 2), (2, 4), (4, 2)]
    for count, devices in shapes:
        arguments = ("configs/demo.yaml", *options, f"run_dir={tmp_path}/{count}x{devices}")
        hosts.start(processes, loopback_only, count, *arguments, devices=devices).ends(0)
        assert_same_run(tmp_path / f"{count}x{devices}", tmp_path / "1x1")
