"""The guide from start to end on a CPU, with SeaweedFS and a mock of EC2's metadata server."""

import os
import re
import signal

import psutil
import pytest

from tests.docs import pretraining
from tests.docs.pretraining import has_checkpoint, steps_recorded

PAGE = "docs/guides/spot-gpus.md"
NOT_RUN = {
    "aws s3 mb": "It needs an AWS account.",
    "sky jobs launch": "It needs a cloud. tests/schedulers/ parses the recipe and trains with it.",
}
pytestmark = [pytest.mark.process, pytest.mark.full]

METADATA_SERVER = """
import signal
from tests.support.metadata import Aws

server = Aws()
signal.signal(signal.SIGUSR1, lambda *_: server.preempt())
print(server.address, flush=True)
while True:
    signal.pause()
"""


@pytest.fixture
def config(reader, s3_bucket):
    """The tokens are in the bucket, and config.yaml is written. The run is too long to finish."""
    pretraining.write_inputs(reader.folder)
    changes = {"s3://my-bucket": s3_bucket.url, "/data/": "", "0.01": "0.1"}
    reader.run("jaxresume prepare", changes, bucket=s3_bucket)
    base = pretraining.tiny("gpu")
    base["train"]["steps"] = 10**7
    return reader.configure("every: auto", base, bucket=s3_bucket)


@pytest.mark.usefixtures("config")
def test_the_check_and_the_drill_pass_and_leave_the_run_alone(reader, s3_bucket):
    reader.run("--check", {"s3://my-bucket": s3_bucket.url}, bucket=s3_bucket)
    reader.run("jaxresume drill", bucket=s3_bucket)
    assert s3_bucket.objects("runs/") == {}


@pytest.mark.usefixtures("config")
def test_a_run_goes_through_a_crash_and_an_interruption(reader, s3_bucket, processes):
    def new_machine():
        server = processes.python("-c", METADATA_SERVER, **s3_bucket.options)
        address = server.until(lambda: server.out.endswith("\n")).out.strip()
        env = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{address}"}
        (command,) = reader.commands("--restarts 3")
        return server, reader.start(command, bucket=s3_bucket, env=env)

    metadata, first = new_machine()
    first.until(lambda: has_checkpoint(s3_bucket))
    (training,) = psutil.Process(first.popen.pid).children()
    training.kill()
    first.until(lambda: steps_recorded(s3_bucket, 2))
    reader.shows("restart 1 in", first.err)

    metadata.send(signal.SIGUSR1)
    reader.shows("Preemption notice", first.ends(75).err)
    (step,) = re.findall(r"stopped at step (\d+)", first.err)
    assert s3_bucket.objects("runs/a/compilation-cache/")

    _, second = new_machine()
    second.until(lambda: steps_recorded(s3_bucket, 3) > 1)
    reader.shows("resuming from", second.err)
    assert f"resuming from step {step}:" in second.err
    reader.run("jaxresume status", {"s3://my-bucket": s3_bucket.url}, bucket=s3_bucket)
    reader.run("jaxresume stop", bucket=s3_bucket)
    assert "warning" not in second.ends(3).err

    reader.run("jaxresume restore", {"../": ""}, bucket=s3_bucket)
    assert set(os.listdir(reader.folder / "gpt-export")) >= pretraining.EXPORTED
