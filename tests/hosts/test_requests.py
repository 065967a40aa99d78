"""Only host 0 looks for requests, and all hosts act on them."""

import pytest

from jaxresume.tools.requests import save, stop
from tests.support.runs import lines, saves, steps

pytestmark = [pytest.mark.process, pytest.mark.full]


def test_all_hosts_save_and_then_exit_3(start, run_dir):
    endless = ("train.epochs=100000", "checkpoint={every_steps: null, every_epochs: null}")
    hosts = start(2, *endless, faults=[["step", None, 0.05]])
    hosts[0].until(lambda: lines(run_dir, "history"))
    answers = [save(run_dir).step, stop(run_dir).step]
    for host in hosts.ends(3):
        assert "Traceback" not in host.err
    assert answers == saves(run_dir) == steps(run_dir)
