"""Real processes as hosts, each with its own pipeline."""

import json
import re

import pytest

from jaxresume.tools.inspect import inspect
from tests.support import hosts
from tests.support.runs import assert_same_run, history, saves

pytestmark = pytest.mark.process


def endings(host):
    return re.findall("ended: (.*)", host.out)


@pytest.fixture
def follow(processes, loopback_only, tmp_path):
    def start(*plans, count=2, **options):
        given = json.dumps([(str(tmp_path / name), plan) for name, plan in plans])
        script = "tests.pipelines.hosts_loop"
        return hosts.start_script(processes, loopback_only, count, script, given, **options).ends(0)

    return start


def test_hosts_stop_together_where_the_first_runs_out_wherever_a_stop_fell(follow, tmp_path):
    uneven = {"records": [40, 24]}
    both = follow(("whole", uneven), ("run", {**uneven, "stop": [0, 2]}), ("run", uneven))
    assert [*map(endings, both)] == [["finished", "Preempted 75", "finished"]] * 2
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    last = history(tmp_path / "run")[-1]
    assert (last["step"], last["examples"], last["eval"]) == (6, 48, {"batches": 2})
    assert inspect(tmp_path / "run").iterator["pipeline"] == [{"next_index": 6}] * 2
    assert "The pipeline of host 1 has ended" in both[0].err
    assert "give the same rows" not in both[0].err


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, 2])
def test_short_batches_late_batches_and_mistakes_leave_no_host_waiting(follow, devices, tmp_path):
    short = {"records": [23, 40]}
    cases = [
        ("short", short, "finished"),
        ("stopped", {**short, "stop": [1, 3], "slow": [0, 4]}, "Preempted"),
        ("stopped", {**short, "stop": [1, 5]}, "Preempted"),  # before its evaluation
        ("stopped", short, "finished"),
        ("same", {"records": [8, 8], "same": True}, "finished"),
        ("empty", {"records": [8, 0]}, "no batch at all"),
        (
            "wide",
            {"records": [40, 40], "wide": [1, 3]},
            "disagree on the batch of step 3: for more",
        ),
        ("failing", {"records": [40, 40], "fail": [1, 3]}, "a bad record"),
    ]
    both = follow(*(case[:2] for case in cases), devices=devices)
    for host in both:
        for line, (_, _, expected) in zip(endings(host), cases, strict=True):
            assert expected in line
    assert saves(tmp_path / "short") == [5]
    assert_same_run(tmp_path / "stopped", tmp_path / "short")
    assert "The last batch of host 0 does not fit" in both[0].err
    assert both[0].err.count("give the same rows") == 1
