"""A Hugging Face model in a bucket."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxresume as jr
from jaxresume.tools.export import export
from tests.pretrained.models import qwen2_tensors, stored_tensors, text_config, write_model
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.runs import bits


@also_on_s3_in_full
@inside
def test_a_model_is_read_from_a_bucket_by_ranges(bucket, tmp_path):
    tensors = qwen2_tensors("bfloat16")
    bucket.upload(write_model(tmp_path / "model", tensors, files=2), "model")

    def read():
        like = {name: jax.device_put(np.zeros(x.shape, x.dtype)) for name, x in tensors.items()}
        return jr.Pretrained(f"{bucket.url}/model").read_weights(like, str)

    assert bits(read()) == bits(tensors)
    name = "model/model-00002-of-00002.safetensors"
    bucket.fault(f"^read {name}", 403, after=4)
    with pytest.raises(jr.ReadFailed):
        read()
    bucket.heal()
    bucket.put(name, bucket.objects()[name][:-9])
    with pytest.raises(jr.Refused, match=f"damaged: {bucket.url}/{name} has .* bytes"):
        read()


@pytest.mark.full
@inside
def test_a_run_starts_from_a_bucket_exports_to_it_and_resumes_without_it(bucket, tmp_path):
    tensors = qwen2_tensors()
    bucket.upload(write_model(tmp_path / "model", tensors, files=2), "model")
    config = text_config(tmp_path, {"name": "llama"}, init_from=f"{bucket.url}/model")
    params = jr.train(config).state["params"]
    export(tmp_path / "run", f"{bucket.url}/out", transformers=True)
    assert bits(stored_tensors(bucket.download("out", tmp_path / "out"))) == bits(tensors)
    bucket.fault(".", 403)
    assert jr.train(config, ["train.steps=2"]).step == 2
    assert bucket.struck() == []
    bucket.heal()

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{bucket.url}/stock", {"params": params})
    task = {"name": "llama", "layers": 2, "kv_heads": 2, "width": 16, "hidden": 24}
    task |= {"qkv_bias": True, "tie_embeddings": True}
    again = text_config(tmp_path / "again", task, init_from=f"{bucket.url}/stock")
    assert bits(jr.train(again).state["params"]) == bits(params)
