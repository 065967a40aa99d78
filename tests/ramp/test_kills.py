"""The trainer with a ramp, in real processes that real signals end."""

import signal

import pytest

from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.tools.audit.audit import audit
from jaxresume.tools.drill.drill import drill
from tests.support import hosts
from tests.support.runs import assert_same_run, history

pytestmark = pytest.mark.process

KILLED = -signal.SIGKILL
# The job saves at each fifth step, so step 6 follows a checkpoint, and step 9 lies between two.
RAMP = ("data.batch_ramp={1: 4, 6: 8, 9: 16}", "train.epochs=2", "train.strict=true")
FIXED = ("train.fixed_reduction=true", "train.microbatch_size=2")


def test_kills_at_each_change_of_size_end_on_the_baseline(train, run_dir, tmp_path):
    baseline = tmp_path / "baseline"
    train(*RAMP, f"run_dir={baseline}").ends(0)
    rows = history(baseline)
    assert [row["examples"] for row in rows[4:12]] == [20, 28, 36, 44, 60, 76, 92, 100]
    assert len(rows) == 19
    rates = [row.metrics["learning_rate"] for row in History(RunDirectory(baseline)).rows(18)]
    assert rates[0] > 2e-4 > rates[1]  # The cosine ends with the run.

    train(*RAMP, faults=[["step", 4, "SIGTERM"]]).ends(75)
    train(*RAMP, faults=[["step", 6, "SIGKILL"]]).ends(KILLED)
    train(*RAMP, faults=[["os.rename", r"/10\.saving$", "SIGKILL"]]).ends(KILLED)
    err = train(*RAMP).ends(0).err
    assert "resuming from step 5" in err
    assert "run again: identical" in err
    assert "code" not in err
    assert_same_run(run_dir, baseline)


@pytest.mark.full
def test_two_hosts_and_one_end_on_the_same_bits(
    job, processes, loopback_only, train, run_dir, tmp_path
):
    def start(**options):
        overrides = (f"run_dir={run_dir}", *RAMP, *FIXED)
        return hosts.start(processes, loopback_only, 2, job.config, *overrides, **options)

    train(*RAMP, *FIXED, f"run_dir={tmp_path}/baseline").ends(0)
    start(each={1: {"faults": [["step", 4, "SIGTERM"]]}}).ends(75)
    start(faults=[["step", 9, "SIGKILL"]]).ends(KILLED, 75, -signal.SIGABRT)
    assert "run again: identical" in start().ends(0)[0].err
    assert_same_run(run_dir, tmp_path / "baseline")


@pytest.mark.full
def test_an_audit_follows_a_ramp_that_was_added_on_the_way(train, run_dir):
    kept = "checkpoint.keep_last=null"
    train(*RAMP[1:], kept, "data.batch_size=4", faults=[["step", 2, "SIGTERM"]]).ends(75)
    train(*RAMP, kept, "--allow-change=data.batch_ramp").ends(0)
    assert audit(run_dir, 0, 15).passed


@pytest.mark.full
def test_a_drill_passes_with_a_ramp_that_changes_only_late(job):
    assert drill(job.config, ["data.batch_ramp={1: 4, 500: 8, 1000: 16}"]).passed
