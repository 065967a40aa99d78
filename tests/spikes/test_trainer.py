"""`train.on_spike`: under the trainer, through real kills, and on two hosts."""

import json
import signal

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.run.directory import recoveries
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.tools.fork import fork
from jaxresume.tools.recoveries import reports
from jaxresume.tools.status import status
from jaxresume.tools.verify import verify
from tests.support import hosts, spikes
from tests.support.configs import write_config
from tests.support.runs import ROOT, assert_same_run, bits, history
from tests.support.spikes import outcomes, task_config

SKIPPED = [(17, "skipped", [14, 19])]
full, process = pytest.mark.full, pytest.mark.process


@pytest.fixture(scope="module")
def recovered(tmp_path_factory):
    run = tmp_path_factory.mktemp("spike") / "run"
    jr.train(task_config(run), ["train.strict=true"])
    return run


def test_the_trainer_recovers_and_its_schedule_follows_the_shorter_run(recovered):
    assert outcomes(recovered) == SKIPPED
    assert 130 in status(recovered).recoveries[0].records
    rates = [row["metrics"]["learning_rate"] for row in history(recovered)]
    expected = [0.005 * (1 + np.cos(np.pi * n / (30 if n < 13 else 24))) for n in range(24)]
    assert rates == pytest.approx(expected, rel=1e-4)


@full
def test_it_is_the_run_that_a_fork_gives(recovered, tmp_path):
    plain = ["train.on_spike=null", "checkpoint.keep_every_steps=13"]
    jr.train(task_config(tmp_path / "plain"), plain)
    fork(tmp_path / "plain", tmp_path / "fork", 13, ["14:19"])
    jr.train(task_config(tmp_path / "fork"), plain)
    assert_same_run(tmp_path / "fork", recovered)


@full
def test_frozen_weights_are_stored_once_through_a_recovery(run_dir, caplog):
    jr.train(task_config(run_dir), ["train.freeze=[bias]"])
    assert outcomes(run_dir) == SKIPPED
    assert caplog.text.count("saved the frozen leaves") == 1
    assert verify(run_dir).ok


def test_a_stored_recovery_is_still_read():
    directory = RunDirectory(ROOT / "tests/fixtures/recoveries-1")
    assert recoveries.read(directory).gaps == {14: 6}
    assert [x.records for x in reports(directory)] == [list(range(104, 152))]


@full
def test_a_row_of_skipped_steps_is_left_out_and_a_single_one_is_not(run_dir):
    config = task_config(run_dir, poisoned=[40, 130, 138, 146, 154], poison=float("inf"))
    jr.train(config, ["train.max_skipped_steps=4", "checkpoint.every_steps=1"])
    assert outcomes(run_dir) == [(17, "skipped", [14, 20])]
    assert [row["step"] for row in history(run_dir) if row["skipped"]] == [6]


@full
@process
@pytest.mark.parametrize(
    "kills",
    [
        [["os.rename", r"recoveries/.*1\.json"], ["step", 18], ["os.rename", r"checkpoints/15$"]],
        [["os.rename", r"recoveries/.*2\.json"], ["os.rename", r"13\.saving$"], ["step", 16]],
        [["os.rename", r"attempts/1/.*end"], ["step", 17], ["os.rename", r"attempts/3/.*end"]],
        [["os.rename", r"attempts/3/.*attempt"], ["step", 14], ["save", 20]],
    ],
    ids=range(4),
)
def test_kills_during_a_recovery_change_nothing(recovered, processes, tmp_path, kills):
    config = write_config(tmp_path, task_config(tmp_path / "run"))
    for kill in kills:
        processes.train(config, faults=[[*kill, "SIGKILL"]], devices=4).ends(-signal.SIGKILL)
    assert "NOT EXACT" not in processes.train(config, devices=4).ends(0).err
    assert_same_run(tmp_path / "run", recovered)
    listed = json.loads(processes.jaxresume("status", tmp_path / "run", "--json").ends(0).out)
    assert [x["skip_steps"] for x in listed["recoveries"]] == [[14, 19]]


@full
@process
def test_the_command_exits_2_at_the_limit(processes, tmp_path):
    config = write_config(tmp_path, task_config(tmp_path / "run"))
    assert "has diverged" in processes.train(config, "train.on_spike.limit=0").ends(2).err
    assert "with the records 104, 105" in processes.train(config).ends(0).err


@full
@process
@pytest.mark.parametrize("pipeline", [False, True])
def test_two_hosts_go_back_together(processes, loopback_only, tmp_path, pipeline):
    options = {"poisoned": [20, 23], "faults": [14], "every_steps": 6, "pipeline": pipeline}
    arguments = ("tests.support.spikes", tmp_path / "run", json.dumps(options))
    hosts.start_script(processes, loopback_only, 2, *arguments).ends(0)
    alone = spikes.loop(tmp_path / "alone", spikes.stream([20, 23]), faults=[14])
    assert bits(jr.restore(tmp_path / "run")) == bits(alone.state)
    assert outcomes(tmp_path / "run") == outcomes(tmp_path / "alone")
    assert [x[1] for x in outcomes(tmp_path / "run")] == ["machine fault", "skipped", "skipped"]


@full
def test_a_healthy_run_of_the_demo_has_no_spike(run_dir):
    result = jr.train(ROOT / "configs/demo.yaml", [f"run_dir={run_dir}", "train.on_spike={}"])
    assert (result.step, outcomes(run_dir)) == (1600, [])


@full
@process
def test_other_device_counts_during_a_recovery_change_nothing(processes, tmp_path):
    fixed = ["train.fixed_reduction=true", "train.microbatch_size=2"]
    config = write_config(tmp_path, task_config(tmp_path / "run"))
    processes.train(config, *fixed, f"run_dir={tmp_path}/whole", devices=1).ends(0)
    for devices, kill in ((2, r"attempts/1/.*end"), (1, r"attempts/2/.*end")):
        killed = processes.train(
            config, *fixed, faults=[["os.rename", kill, "SIGKILL"]], devices=devices
        )
        killed.ends(-signal.SIGKILL)
    processes.train(config, *fixed, devices=2).ends(0)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert outcomes(tmp_path / "run") == SKIPPED
