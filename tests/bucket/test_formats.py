"""Token shards and images in a bucket are read in place, and give the batches of a local copy."""

import collections

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import fingerprint
from jaxresume.storage import remote
from tests.data.test_images import epoch, make_folder
from tests.support import hosts
from tests.support.bucket import also_on_s3_in_full, inside, on_both
from tests.support.configs import write_config
from tests.support.runs import history
from tests.support.token_files import FIXTURES, GPT2, batches, write_megatron


@also_on_s3_in_full
@inside
def test_each_format_of_tokens_gives_the_batches_of_a_local_copy(bucket, tmp_path):
    for name in ("llmc-llama-3", "megatron", "datatrove-gpt-2"):
        bucket.upload(FIXTURES / name, name)
    for name, packing in [
        ("llmc-llama-3/*.bin", "windows"),
        ("megatron", "masked_windows"),
        ("megatron/*.bin", "documents"),
        ("megatron/web_1_text_document", "windows"),
        ("datatrove-gpt-2/*.ds", "documents"),
    ]:
        there = batches(f"{bucket.url}/{name}", packing=packing, cache_limit=0)
        assert there == batches(f"{FIXTURES}/{name}", packing=packing), name
    (folder := tmp_path / "npy").mkdir()
    for number, dtype in enumerate(["uint16", ">i4", "int64"]):
        np.save(folder / f"{number}.npy", np.arange(45, dtype=dtype))
    bucket.upload(folder, "npy")
    assert batches(f"{bucket.url}/npy", cache_limit=0) == batches(folder)


@inside
def test_more_shards_cost_no_more_listings_and_no_request_for_their_tokens(bucket, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number in range(12):
        write_megatron(folder / f"{number:02d}", [np.arange(20)])
    bucket.upload(folder, "shards")

    def requests_to_open(pattern):
        before = len(bucket.requests())
        open_source(f"{bucket.url}/shards/{pattern}.bin", 8)
        return bucket.requests()[before:]

    requests_to_open("00")  # The first use of a bucket makes requests of its own.
    few, many = requests_to_open("1*"), requests_to_open("0*")
    kinds = [collections.Counter(request.split()[0] for request in made) for made in (few, many)]
    assert kinds[0]["list"] == kinds[1]["list"] > 0
    assert kinds[1]["read"] - kinds[0]["read"] == 3 * (10 - 2)
    assert not [request for request in many if request.endswith(".bin") and "*" not in request]


@pytest.mark.full
@on_both
@inside
def test_images_are_fetched_once_each(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(remote.RemoteBytes, "require_unchanged", lambda _: None)  # It reads too.
    folder = make_folder(tmp_path / "pets")
    bucket.upload(folder, "pets")
    assert fingerprint(open_source(f"{bucket.url}/pets")) == fingerprint(jr.ImageFolder(folder))
    before = len(bucket.requests())
    there = epoch(
        f"{bucket.url}/pets", format="images", cache_limit=0, readers=2, reader_processes=True
    )
    np.testing.assert_equal(there, epoch(folder))
    reads = [request for request in bucket.requests()[before:] if request.endswith(".png")]
    assert len(reads) == len(set(reads)) == 12


@pytest.mark.full
@pytest.mark.process
@on_both
def test_two_hosts_train_on_packed_megatron_documents_in_place(bucket, processes, tmp_path):
    bucket.upload(FIXTURES / "datatrove-megatron-gpt-2", "web")
    data = {"batch_size": 4, "sequence_length": 8, "packing": "documents", "cache_limit": 0}
    config = {
        "run_dir": str(tmp_path / "local"),
        "task": {"name": "gpt", "layers": 1, "heads": 1, "width": 4, "vocab_size": GPT2},
        "data": {**data, "train": str(FIXTURES / "megatron-others/merged")},
        "train": {"epochs": 1},
    }
    path, options = write_config(tmp_path, config), dict(bucket.options)
    processes.train(path).ends(0)
    moved = [f"run_dir={tmp_path}/hosts", f"data.train={bucket.url}/web/*_tokens"]
    hosts.start(processes, options.pop("prefix"), 2, path, *moved, **options).ends(0)
    there, here = ([row["batch"] for row in history(tmp_path / x)] for x in ("hosts", "local"))
    assert there == here != []
