"""The guide from start to end, with the bucket emulator and a stand-in cloud whose TPU is a CPU."""

import os
import shutil

import pytest

from tests.docs import pretraining
from tests.docs.pretraining import has_checkpoint, run_script, steps_recorded, worker
from tests.tpu.conftest import cloud  # noqa: F401

PAGE = "docs/guides/tpus.md"
NOT_RUN = {
    "gcloud auth login": "It needs a Google account.",
    "gcloud storage buckets create": "tests/tpu/test_real_gcloud.py gives it to gcloud's parser.",
    "jaxresume plan": "It needs the TPU compiler. tests/tools/test_plan.py plans the same config.",
}
pytestmark = [pytest.mark.process, pytest.mark.full]

ON_A_CPU = {"16 x TPU v5 lite on 4 hosts": "1 x cpu"}


def test_a_run_from_its_text_to_its_export(reader, bucket, cloud):  # noqa: F811
    own = {"gs://my-bucket": bucket.url}
    pretraining.write_inputs(reader.folder)
    reader.run("jaxresume prepare", {**own, "/data/": "", "0.001": "0.1"}, bucket=bucket)
    config = reader.configure("every: auto", pretraining.tiny("gpt2_124m"), bucket=bucket)
    assert "hang_timeout: 15m" in config.read_text()
    assert "16 x tpu on 4 hosts" in reader.run("--check", own, bucket=bucket)
    assert bucket.objects("runs/") == {}

    # The first TPU saves at step 10 and stalls at step 16, so that its preemption loses steps.
    cloud.attempts_do(
        worker('[["step", 16, 600]]', "checkpoint.every=1h checkpoint.every_steps=10"),
        worker('[["step", null, 0.1]]'),
    )
    shutil.copy(config, cloud.work)
    (launch,) = reader.commands("tpu_scripts/launch.sh", {**own, "v5e-16": "v5e-8"})  # one worker
    launcher = run_script(cloud, launch, "--poll=1", **bucket.options)
    launcher.until(lambda: has_checkpoint(bucket) and steps_recorded(bucket, 1) >= 12)
    launcher.until(lambda: "starting a new run" in launcher.out)
    reader.shows("WAITING_FOR_RESOURCES", launcher.err + launcher.out, ON_A_CPU)

    cloud.preempt(notice=False)
    launcher.until(lambda: steps_recorded(bucket, 2) >= 6 and "run again" in launcher.out)
    reader.shows("was preempted", launcher.err + launcher.out, ON_A_CPU)
    assert "resuming from step 10:" in launcher.out
    assert bucket.objects("runs/a/compilation-cache/")

    reader.run("jaxresume status", own | ON_A_CPU, bucket=bucket)
    (logs,) = reader.commands("tpu_scripts/logs.sh", own)
    assert "[w0] resuming from step 10:" in run_script(cloud, logs, **bucket.options).ends(0).out

    reader.run("jaxresume stop", bucket=bucket)
    launcher.ends(3)
    assert cloud.is_empty()

    reader.run("jaxresume restore", {"../": ""}, bucket=bucket)
    assert set(os.listdir(reader.folder / "gpt2-export")) >= pretraining.EXPORTED
    (teardown,) = reader.commands("tpu_scripts/teardown.sh", own)
    err = run_script(cloud, teardown, **bucket.options).ends(0).err
    reader.shows("tpu_scripts/teardown.sh", err)
