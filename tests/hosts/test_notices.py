"""One host's notice, and host 0's interval, become decisions of all."""

import pytest

from jaxresume.tools.status import status
from tests.support.runs import ending, history, lines, steps

pytestmark = [pytest.mark.process, pytest.mark.full]


def test_all_save_by_the_automatic_interval_and_stop_at_one_hosts_notice(start, run_dir, tmp_path):
    file = tmp_path / "going"
    overrides = ["train.epochs=100000", "checkpoint={every: auto, every_epochs: null}"]
    overrides.append("data.eval=null")
    hosts = start(2, *overrides, each={1: {"overrides": [f"train.notice=file:{file}"]}})
    hosts[0].until(lambda: "for now" in hosts[0].err)
    file.touch()
    hosts.ends(75)
    assert f"{file} has appeared" in hosts[1].err
    assert ending(run_dir, 1)["reason"] == "notice"
    assert steps(run_dir)[-1] == len(history(run_dir))
    assert "time" in lines(run_dir, "saves")[0]["reasons"]
    assert status(run_dir).interval.save_cost > 0
