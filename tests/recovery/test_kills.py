"""Real `jaxresume train` processes, real signals, and the baseline's bits at the end."""

import json
import re
import signal

import numpy as np
import pytest

from tests.support.runs import assert_same_run, bits, history, lines, saved_state, steps

pytestmark = pytest.mark.process

SLOW_STEPS = ["step", None, 0.25]
KILLED = -signal.SIGKILL


def reached(run, step):
    return lambda: any(line["step"] >= step for line in lines(run, "history"))


def saving(run, step):
    return lambda: any(run.glob(f"checkpoints/{step}.saving*"))


def slow_commit(step):
    return ["os.rename", rf"/{step}\.saving$", 2]


def test_sigterm_mid_epoch_and_mid_save_loses_no_step(job, train, run_dir):
    train(faults=[SLOW_STEPS], fresh=True).until(reached(run_dir, 2)).send(signal.SIGTERM).ends(75)
    assert steps(run_dir)[-1] == len(history(run_dir))
    second = train(faults=[SLOW_STEPS, slow_commit(10)])
    second.until(saving(run_dir, 10)).send(signal.SIGTERM).ends(75)
    assert re.search(r"resuming from step \d+: epoch 0, example \d+ of 100", second.err)
    train().ends(0)
    assert_same_run(run_dir, job.baseline)
    assert [line["step"] for line in lines(run_dir, "history") if "batch" in line] == [
        *range(1, 22)
    ]


def test_sigkill_mid_epoch_and_mid_save_ends_on_the_baseline(job, train, run_dir):
    first = train(faults=[SLOW_STEPS, ["step", 13, 600]], fresh=True)
    first.until(reached(run_dir, 12)).until(lambda: 10 in steps(run_dir))
    first.send(signal.SIGKILL).ends(KILLED)
    second = train(faults=[["os.rename", r"/20\.saving$", 600]], fresh=True)
    second.until(saving(run_dir, 20)).until(reached(run_dir, 20)).send(signal.SIGKILL).ends(KILLED)
    assert "steps 11-12 run again: identical" in second.err
    assert re.search(r"steps 16-2[01] run again: identical", train().ends(0).err)
    assert_same_run(run_dir, job.baseline)


def test_a_death_in_the_evaluation_after_an_epochs_last_batch_loses_nothing(job, train, run_dir):
    timed = ("checkpoint={every: 1ms, every_epochs: null}",)
    first = train(*timed, faults=[["step", 7, 2], ["evaluation", 1, 600]])
    first.until(lambda: 7 in steps(run_dir)).send(signal.SIGKILL).ends(KILLED)
    assert "eval" not in history(run_dir)[6]
    err = train(*timed).ends(0).err
    assert "resuming from step 7: epoch 1, example 0" in err
    assert err.count("evaluation at step 7:") == 1
    assert_same_run(run_dir, job.baseline)


def test_sigterm_in_compilation_and_in_an_evaluation_and_the_deadline(job, train, run_dir):
    train(faults=[["tracing", None, "SIGTERM"]]).ends(75)
    assert steps(run_dir) == []
    train(faults=[["compilation", None, "SIGTERM"]]).ends(75)
    assert steps(run_dir) == [1]
    train("train.max_time=0.01s").ends(75)
    assert steps(run_dir) == [1, 2]
    train(faults=[["evaluation", 3, "SIGTERM"], ["step", 3, "SIGUSR1"]]).ends(75)
    assert (steps(run_dir)[-1], "eval" in history(run_dir)[-1]) == (21, False)
    assert 3 in [line["step"] for line in lines(run_dir, "saves")]
    train().ends(0)
    assert_same_run(run_dir, job.baseline)
    assert "already finished" in train().ends(0).err


def test_a_second_ctrl_c_leaves_at_once(job, train, run_dir):
    process = train(faults=[["step", 9, "SIGINT"], ["os.rename", r"/9\.saving$", 600]])
    process.until(saving(run_dir, 9)).send(signal.SIGINT).ends(-signal.SIGINT)
    assert "press it again" in process.err
    train().ends(0)
    assert_same_run(run_dir, job.baseline)


def test_stock_orbax_loads_the_result_with_no_jaxresume(job, processes):
    script = """
import json, sys
sys.modules["jaxresume"] = None
import orbax.checkpoint.experimental.v1 as ocp
items = ocp.load_checkpointables(sys.argv[1])
print(json.dumps([items["data"], items["state"]["params"]["layers"]["2"]["bias"].tolist()]))
"""
    out = processes.python("-c", script, job.baseline / "checkpoints/21").ends(0).out
    cursor, bias = json.loads(out)
    assert cursor == {"format": 1, "epoch": 3, "offset": 0, "examples": 300}
    assert bias == saved_state(job.baseline)["params"]["layers"]["2"]["bias"].tolist()


def test_saved_on_eight_devices_restores_on_one_and_two_with_the_same_order(
    job, train, run_dir, processes, tmp_path
):
    train(devices=8, faults=[["step", 4, "SIGTERM"]]).ends(75)
    for devices, stop in ((1, 12), (2, 21)):
        at = steps(run_dir)[-1]
        arguments = (job.config, run_dir, tmp_path / "restored.npz")
        processes.python("-m", "tests.support.restored", *arguments, devices=devices).ends(0)
        with np.load(tmp_path / "restored.npz") as restored:
            assert bits(dict(restored)) == bits(saved_state(run_dir, at)) != {}
        process = train(devices=devices, faults=[["step", stop, "SIGTERM"]])
        assert "Rounding may differ" in process.ends(75).err
    for row, expected in zip(history(run_dir), history(job.baseline), strict=True):
        assert row["batch"] == expected["batch"]
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_the_output_is_ours_alone(job):
    ours = r"starting a new run|step \d+/21|saved step|epoch \d done|evaluation at|finished at"
    assert [line for line in job.err.splitlines() if not re.match(ours, line)] == []
