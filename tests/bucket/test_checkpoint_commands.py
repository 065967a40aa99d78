"""The Orbax command line in a bucket."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import jaxresume as jr
from jaxresume.errors import ReadFailed, SaveFailed
from jaxresume.run.checkpoints import checkpoints
from jaxresume.tools.diff import diff
from jaxresume.tools.export import export
from jaxresume.tools.verify import verify
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.runs import ROOT, bits, saved_state

TRAINED = ROOT / "tests/fixtures/format-1/run"


@also_on_s3_in_full
@inside
def test_a_run_in_a_bucket_is_read_and_exported_to_one(bucket, tmp_path):
    bucket.upload(TRAINED, "run")
    run, params = f"{bucket.url}/run", bits(saved_state(TRAINED)["params"])
    assert [(row.step, bool(row.metrics)) for row in checkpoints(run)] == [(3, False), (7, True)]
    export(run, f"{bucket.url}/w.safetensors", "best", only="params")
    assert bits(safetensors.numpy.load(bucket.objects()["w.safetensors"])) == params
    with pytest.raises(jr.Refused, match="exists already"):
        export(run, f"{bucket.url}/w.safetensors")
    bucket.fault("^write orbax/layers.1", 403)
    with pytest.raises(SaveFailed):
        export(run, f"{bucket.url}/orbax", only="params")
    bucket.heal()
    with pytest.raises(jr.Refused, match="half written"):
        verify(f"{bucket.url}/orbax")
    export(run, f"{bucket.url}/orbax", only="params", overwrite=True)
    # Stock Orbax reads gs://, and s3:// only once it is downloaded.
    out = f"{bucket.url}/orbax" if bucket.scheme == "gs" else bucket.download("orbax", tmp_path)
    assert bits(ocp.StandardCheckpointer().restore(out)) == params
    assert diff(run, TRAINED).differences == []
    bucket.put("run/checkpoints/3.unfinished", b"{}")
    bucket.delete("run/checkpoints/3/state")
    result = verify(run)
    assert (result.ok, len(result.checkpoints)) == (True, 1)


@inside
def test_a_failed_read_is_no_damage_but_a_lost_object_is(bucket):
    steps = f"{bucket.url}/steps"
    with ocp.CheckpointManager(steps) as manager:
        for step in (1, 2):
            weights = {"w": np.random.default_rng(step).random(999)}
            manager.save(step, args=ocp.args.StandardSave(weights))
    bucket.delete("steps/2/commit_success.txt")
    assert [row.step for row in checkpoints(steps)] == [1]
    bucket.fault("^read .*process_0/d/", 403)
    with pytest.raises(ReadFailed, match="no sign of damage"):
        verify(steps)
    bucket.heal()
    assert verify(steps).ok
    bucket.delete("steps/1/default/ocdbt.process_0/d/")
    assert [problem.leaf for problem in verify(steps).checkpoints[0].problems] == ["w"]
