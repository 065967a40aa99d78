"""A pipeline's states, one for each host, in a run that is kept in a bucket."""

import pytest

from tests.support import hosts
from tests.support.bucket import also_on_s3_in_full
from tests.support.configs import write_config
from tests.support.pipelines import task_config
from tests.support.runs import assert_same_run

pytestmark = [also_on_s3_in_full, pytest.mark.process, pytest.mark.full]


def test_two_hosts_go_on_from_their_own_states(bucket, processes, tmp_path):
    config = write_config(tmp_path, task_config(f"{bucket.url}/run", rows=4))
    options = dict(bucket.options)
    prefix = options.pop("prefix")

    def start(*overrides, **more):
        return hosts.start(processes, prefix, 2, config, *overrides, **options, **more)

    start(f"run_dir={tmp_path / 'whole'}").ends(0)
    start(each={1: {"faults": [["step", 2, "SIGTERM"]]}}).ends(75)
    assert "of the pipeline" in start().ends(0)[0].err
    assert_same_run(bucket.download("run", tmp_path / "run"), tmp_path / "whole")
