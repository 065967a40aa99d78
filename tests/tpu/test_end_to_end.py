"""launch.sh with real training: two hosts, a bucket, two preemptions and a wait for capacity."""

import shlex
import shutil
import sys

import psutil
import pytest

from tests.support import hosts
from tests.support.configs import mlp_config, write_config
from tests.support.runs import ROOT, assert_same_run, ending, steps
from tests.tpu import gcloud

pytestmark = [pytest.mark.process, pytest.mark.full]


def train(port, freeze_at=None):
    """The checkout that was sent trains. Host 0 freezes at a step, to be preempted there."""
    return f"""
        faults='[]'
        [ "$WORKER_NUMBER" = 1 ] || faults='[["step", {freeze_at or -1}, "SIGSTOP"]]'
        PYTHONPATH=../checkout:{shlex.quote(str(ROOT))} JAX_NUM_CPU_DEVICES=1 \\
            exec {shlex.quote(sys.executable)} -m tests.support.faults "$faults" "$@" \\
            --coordinator=127.0.0.1:{port} --num-processes=2 --process-id="$WORKER_NUMBER"
    """


def is_frozen(machine):
    every = psutil.process_iter(["status"])
    stopped = {process.pid for process in every if process.info["status"] == psutil.STATUS_STOPPED}
    return stopped.intersection(gcloud.processes_on(machine))


def test_a_run_that_is_preempted_twice_ends_on_the_same_bits(cloud, bucket, processes, tmp_path):
    config = {**mlp_config(cloud.work), "task": {"name": "my_task.py:make_task"}}
    config["data"].update(train="train.npz", eval="eval.npz")
    config["optimizer"] = {"learning_rate": 1e-2}
    write_config(cloud.work, config)
    shutil.copy(ROOT / "tests/support/task.py", cloud.work / "my_task.py")
    baseline = (bucket.options["prefix"], 2, "config.yaml", f"run_dir={tmp_path}/baseline")
    hosts.start(processes, *baseline, cwd=cloud.work).ends(0)

    cloud.set(fates=["granted", "no capacity"])
    cloud.attempts_do(train(21001, freeze_at=4), train(21002, freeze_at=19), train(21003))
    place = {"hosts": 2, "poll": 1, "run": f"{bucket.url}/run"}
    assert bucket.options["env"]["GCE_METADATA_HOST"].startswith("127.0.0.1:")  # for the notice
    launcher = cloud.launch("--zone=us-east5-b", "--retries=1", **place, **bucket.options)

    launcher.until(lambda: is_frozen(cloud.root / "tpus"))
    cloud.preempt(notice=True)
    (signalled,) = steps(bucket.download("run", tmp_path / "signalled"))
    assert 4 <= signalled < 7

    launcher.until(lambda: is_frozen(cloud.root / "tpus"))
    cloud.preempt(notice=False)

    launcher.ends(0)
    assert cloud.is_empty()
    zones = [flags["zone"] for flags in cloud.calls("create")]
    assert zones == ["us-west4-a", "us-west4-a", "us-east5-b", "us-west4-a"]
    assert "[w0] finished at step 21" in launcher.out
    assert "waiting up to" not in launcher.out  # for the lease of the TPU that got no signal
    run = bucket.download("run", tmp_path / "finished")
    assert "SIGTERM" in str(ending(run, 1))
    assert not (run / "attempts/2/end.json").exists()
    assert_same_run(run, tmp_path / "baseline")
