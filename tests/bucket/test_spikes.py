"""A recovery in a bucket, where the lease stays held from one attempt to the next."""

import pytest

from jaxresume.run.directory import inbox
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage import growing
from jaxresume.tools.status import status
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.runs import bits, history
from tests.support.spikes import loop, outcomes, stream

pytestmark = [also_on_s3_in_full, pytest.mark.process, pytest.mark.full]


@inside
def test_a_run_recovers_through_a_stop(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    run = f"{bucket.url}/run"
    loop(run, stream([20]), every_steps=9, events={24: "SIGTERM"})
    state = loop(run, stream([20]), every_steps=9).state
    assert bits(state) == bits(loop(tmp_path / "local", stream([20])).state)
    assert history(run) == history(tmp_path / "local")
    assert outcomes(run) == [(20, "skipped", [17, 22])]


@inside
def test_an_attempt_that_has_gone_back_is_no_longer_asked(bucket):
    run, alive = f"{bucket.url}/run", []

    def each(_):
        directory = RunDirectory(run)
        if directory.numbers() == [1, 2] and not alive:
            alive.extend(inbox.is_open(directory, number) for number in (1, 2))

    loop(run, stream(batches=22), faults=[20], every_steps=15, each=each)
    assert alive == [False, True]
    assert status(run).recoveries[0].first_difference == 20
