"""Many hosts writing to one bucket, as on a TPU slice."""

import pytest

from tests.support import hosts
from tests.support.bucket import also_on_s3_in_full
from tests.support.runs import history, steps

pytestmark = [also_on_s3_in_full, pytest.mark.process]


@pytest.mark.full
def test_two_hosts_stop_and_one_goes_on_from_the_bucket(job, bucket, processes, tmp_path):
    run = (f"run_dir={bucket.url}/run", "checkpoint.every_steps=null")
    options = dict(bucket.options)
    second = {1: {"faults": [["step", 15, "SIGTERM"]]}}
    arguments = (options.pop("prefix"), 2, job.config, *run, "mesh.fsdp=2")
    hosts.start(processes, *arguments, each=second, **options).ends(75)
    assert steps(bucket.download("run", tmp_path / "stopped")) == [14, 16]
    assert (
        "resuming from step 16" in processes.train(job.config, *run, **bucket.options).ends(0).err
    )
    rows = history(bucket.download("run", tmp_path / "finished"))
    for row, expected in zip(rows, history(job.baseline), strict=True):
        assert row["batch"] == expected["batch"]
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4)
