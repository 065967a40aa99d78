"""A run in each kind of bucket, as the page shows."""

import json

import pytest

from tests.support.configs import write_blobs
from tests.support.runs import steps

PAGE = "docs/reference/buckets.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

CONFIG = {
    "task": {"name": "mlp", "hidden": [4]},
    "data": {"batch_size": 16},
    "train": {"steps": 2},
}


def upload_data(bucket, folder):
    write_blobs(folder / "uploaded.npz", 32)
    bucket.put("train.npz", (folder / "uploaded.npz").read_bytes())


def test_the_config_the_data_and_the_run_are_in_cloud_storage(reader, bucket, tmp_path):
    upload_data(bucket, tmp_path)
    bucket.put("mlp.yaml", json.dumps(CONFIG).encode())

    reader.run("jaxresume history", bucket=bucket)
    assert steps(bucket.download("runs/a", tmp_path / "copy")) == [2]
    assert "lease.json" not in bucket.objects("runs/a/")


def test_a_run_is_kept_at_the_endpoint_of_another_provider(reader, s3_bucket, tmp_path):
    upload_data(s3_bucket, tmp_path)
    (reader.folder / "mlp.yaml").write_text(json.dumps(CONFIG))
    endpoint = {"http://storage.internal:9000": s3_bucket.options["env"]["AWS_ENDPOINT_URL"]}

    printed = reader.run("export AWS_ENDPOINT_URL", endpoint, bucket=s3_bucket)
    assert "finished" in printed
    assert steps(s3_bucket.download("runs/a", tmp_path / "copy")) == [2]
