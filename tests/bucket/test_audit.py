import pytest

import jaxresume as jr
from jaxresume.storage import growing
from jaxresume.tools.audit.audit import audit
from tests.support.bucket import inside, on_both
from tests.support.configs import mlp_config


@pytest.mark.process
@pytest.mark.full
@on_both
@inside
def test_a_run_in_a_bucket_is_audited_and_left_as_it_is(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    run = f"{bucket.url}/run"
    jr.train(mlp_config(tmp_path), [f"run_dir={run}", "train.lora={rank: 2}"])
    before = bucket.objects()
    verdict = audit(run)
    assert (verdict.passed, verdict.from_step, verdict.to_step) == (True, 14, 21)
    assert bucket.objects() == before
    arrays = {key: x for key, x in before.items() if "/21/" in key and "/d/" in key}
    key = max(arrays, key=lambda key: len(arrays[key]))
    bucket.put(key, bytes(byte ^ 1 for byte in arrays[key]))
    assert audit(run).what == "checkpoint"
