import pytest

import jaxresume as jr
from jaxresume.storage import growing
from jaxresume.tools.trying.evaluate import evaluate
from jaxresume.tools.trying.sample import Options, sample
from tests.pretrained.models import text_config
from tests.support.bucket import inside, on_both
from tests.support.runs import history


@pytest.mark.process
@pytest.mark.full
@on_both
@inside
def test_a_run_in_a_bucket_is_tried_and_left_as_it_is(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    run, task = f"{bucket.url}/run", {"name": "gpt", "layers": 1, "width": 16}
    (tmp_path / "eval.txt").write_text("Some text that was held out. " * 9)
    config = text_config(tmp_path, task, 2, optimizer={}, train={"lora": {"rank": 2}})
    overrides = [f"run_dir={run}", f"data.eval={tmp_path}/eval.txt", "eval.prompt=The"]
    said = jr.train(config, overrides).sample
    before = bucket.objects()
    assert evaluate(run).metrics == history(run)[-1]["eval"]
    written = sample(run, "The", options=Options(max_tokens=8)).text
    assert said.startswith("The" + written.rstrip("\ufffd"))
    assert written.strip("\ufffd")
    assert bucket.objects() == before
