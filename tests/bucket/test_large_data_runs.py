"""Whole runs on data that is read from a bucket, held against a run on a local copy."""

import signal

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data import sources
from tests.support import hosts
from tests.support.bucket import also_on_s3_in_full, inside, on_both
from tests.support.configs import mlp_config, write_config
from tests.support.loops import loop
from tests.support.runs import assert_same_run, history, lines, steps

pytestmark = pytest.mark.process


def put_ids(bucket, tmp_path, ids):
    np.save(tmp_path / "id.npy", ids)
    bucket.put("id.npy", (tmp_path / "id.npy").read_bytes())


def ids_in(folder, **options):
    return jr.Stream({"id": f"{folder}/id.npy"}, batch_size=4, epochs=1, **options)


@pytest.mark.full
@on_both
@inside
def test_a_run_moves_between_a_disk_a_copy_and_reading_in_place(bucket, tmp_path):
    put_ids(bucket, tmp_path, np.arange(50))
    loop(tmp_path / "baseline", ids_in(tmp_path))
    loop(tmp_path / "run", ids_in(tmp_path), stop_at=3)
    loop(tmp_path / "run", ids_in(bucket.url, cache_limit=0), stop_at=6)
    loop(tmp_path / "run", ids_in(bucket.url, cache_limit="1MB"), stop_at=9)
    loop(tmp_path / "run", ids_in(tmp_path))
    assert_same_run(tmp_path / "run", tmp_path / "baseline")


@pytest.mark.full
@on_both
@inside
def test_nothing_that_is_committed_rests_on_a_changed_object(bucket, tmp_path):
    put_ids(bucket, tmp_path, np.arange(600))
    loop(tmp_path / "baseline", ids_in(tmp_path))

    def replace(run):
        if run.step == 5:
            put_ids(bucket, tmp_path, np.arange(600)[::-1])

    with pytest.raises(jr.Refused, match=f"{bucket.url}/id.npy has changed"):
        loop(tmp_path / "run", ids_in(bucket.url, cache_limit=0), each=replace, every_steps=4)
    with pytest.raises(jr.Refused, match="other values in id"):
        loop(tmp_path / "run", ids_in(bucket.url, cache_limit=0))
    put_ids(bucket, tmp_path, np.arange(600))
    assert loop(tmp_path / "run", ids_in(bucket.url, cache_limit=0)).seen[0] != []
    assert_same_run(tmp_path / "run", tmp_path / "baseline")


@also_on_s3_in_full
@inside
def test_a_resume_refuses_a_change_that_the_fingerprints_sample_misses(
    bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(sources, "WHOLE_UP_TO", 0)
    monkeypatch.setattr(sources, "_SAMPLED_BLOCKS", 2)
    ids = np.arange(6000)

    def go_on(to, **options):
        stream = ids_in(bucket.url, cache_limit=0, shuffle=False)
        return loop(tmp_path / "run", stream, stop_at=to, **options)

    put_ids(bucket, tmp_path, ids)
    go_on(2)
    put_ids(bucket, tmp_path, np.where(ids == 3000, 0, ids))
    with pytest.raises(jr.Refused, match=f"replaced since step 2.*\n  {bucket.url}/id.npy"):
        go_on(4)
    put_ids(bucket, tmp_path, ids)
    go_on(4)
    put_ids(bucket, tmp_path, np.where(ids == 3000, 0, ids))
    go_on(6, allow_change=["data.objects"])
    go_on(8)
    assert steps(tmp_path / "run")[-1] == 8


@pytest.fixture
def columns(bucket, tmp_path, processes):
    """A config with a finished baseline, and the overrides that read its data from the bucket."""
    config = mlp_config(tmp_path, records=400)
    for part in ("train", "eval"):
        (tmp_path / part).mkdir()
        for key, column in np.load(config["data"][part]).items():
            np.save(tmp_path / part / key, column)
        bucket.upload(tmp_path / part, part)
        config["data"][part] = str(tmp_path / part)
    path = write_config(tmp_path, {**config, "train": {"epochs": 2}})
    processes.train(path).ends(0)
    data = [f"data.{part}={bucket.url}/{part}" for part in ("train", "eval")]
    return [path, f"run_dir={tmp_path}/moved", *data, "data.cache_limit=0"]


@pytest.mark.full
@on_both
def test_sigterm_while_the_bucket_stalls_saves_and_exits(bucket, columns, processes, tmp_path):
    bucket.fault("^read train/x.npy", "hold", after=200)
    process = processes.train(*columns, **bucket.options)
    process.until(lambda: bucket.struck() and len(lines(tmp_path / "moved", "history")) > 2)
    assert "reading" in process.send(signal.SIGTERM).ends(75).err
    assert steps(tmp_path / "moved")
    bucket.heal()
    processes.train(*columns, "data.cache_limit=1GB", **bucket.options).ends(0)
    assert_same_run(tmp_path / "moved", tmp_path / "run")


@pytest.mark.full
@on_both
def test_two_hosts_each_fetch_their_own_rows(bucket, columns, processes, tmp_path):
    options = dict(bucket.options)
    hosts.start(processes, options.pop("prefix"), 2, *columns, **options).ends(0)
    for row, expected in zip(history(tmp_path / "moved"), history(tmp_path / "run"), strict=True):
        assert row["batch"] == expected["batch"]
    # 800 rows in all. Each host also has a fingerprint to take, and is ahead at the end.
    assert bucket.requests().count("read train/x.npy") < 1500
