"""Data that is read from a bucket by ranges gives the batches of a local copy, bit for bit."""

import functools
import itertools
import pickle

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data import whole_file
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.stream import StreamParts
from jaxresume.data.tokens import source as token_source
from jaxresume.storage import cache, fetching, remote
from tests.data.test_images import make_folder
from tests.support import token_files
from tests.support.bucket import also_on_s3_in_full, inside, on_both, until
from tests.tokens.chats import make_chat_store, turns
from tests.tokens.stores import jsonl, make_store, write

TOKENS = np.random.default_rng(0).integers(0, 50000, 6000).astype(np.uint16)
OPTIONS = {"batch_size": 8, "sequence_length": 31, "format": "uint16"}


def put_shards(bucket, tmp_path, names=("a.bin", "b c+é%20=.bin", "d.bin")):
    (tmp_path / "shards").mkdir()
    for name, part in zip(names, np.array_split(TOKENS, len(names)), strict=True):
        part.tofile(tmp_path / "shards" / name)
    bucket.upload(tmp_path / "shards", "shards")
    return f"{bucket.url}/shards", str(tmp_path / "shards")


def take(stream, count):
    batches = iter(stream)
    try:
        return list(itertools.islice(batches, count))
    finally:
        batches.close()


def assert_same_batches(there, here, count):
    for ours, expected in zip(take(there, count), take(here, count), strict=True):
        assert ours.keys() == expected.keys()
        for key in ours:
            np.testing.assert_array_equal(ours[key], expected[key], strict=True)


def assert_same_data(make, bucket, tmp_path, count=4):
    there, here = make(f"{bucket.url}/data"), make(tmp_path / "data")
    assert_same_batches(there, here, count)
    assert fingerprint(StreamParts(there).source) == fingerprint(StreamParts(here).source)


def jitter(record, generator):
    return {"tokens": record["tokens"] + generator.integers(9)}


@also_on_s3_in_full
@pytest.mark.parametrize("limit", [0, "1GB"])
@inside
def test_every_kind_of_source_gives_the_local_batches(bucket, tmp_path, limit):
    data = tmp_path / "data"
    for folder in ("text", "columns"):
        (data / folder).mkdir(parents=True)
    for number in range(3):
        (data / f"text/{number}.txt").write_text(f"text number {number}. " * 9)
    np.save(data / "columns/x", np.arange(120.0).reshape(20, 2, 3))
    np.save(data / "columns/y", np.arange(20, dtype=">i4"))
    np.save(data / "tokens", TOKENS[:400])
    make_store(data, [f"{number} " * (number % 13) for number in range(1, 60)])
    bucket.upload(data, "data")

    def stream(source, **options):
        return jr.Stream(source, batch_size=6, cache_limit=limit, **options)

    def mixture(root):
        sources = {name: f"{root}/{name}" for name in ("text", "tokens.npy", "store")}
        return jr.Mixture(sources, dict(zip(sources, (1, 2, 3), strict=True)))

    for make in (
        lambda root: stream(f"{root}/columns", tail="carry"),
        lambda root: stream(f"{root}/store", sequence_length=20, packing="masked_windows"),
        lambda root: stream(f"{root}/store", sequence_length=20, packing="documents"),
        lambda root: stream(mixture(root), sequence_length=20, transform=jitter, readers=2),
    ):
        assert_same_data(make, bucket, tmp_path)
    assert bool(limit) == cache.folder().exists()


@pytest.mark.full
@on_both
@inside
def test_parts_chats_megatron_and_images_give_the_local_batches(bucket, tmp_path):
    data = tmp_path / "data"
    texts = write(data / "in.jsonl", jsonl(f"{number} " * (number % 13) for number in range(99)))
    for part in range(3):
        prepare([texts], str(data / "parts"), shard=f"{part}/3")
    (data / "megatron").mkdir()
    for name in "ab":
        token_files.write_megatron(data / "megatron" / name, token_files.documents(50000))
    make_folder(data / "pets")
    make_chat_store(data, [turns("why?" * number, "so " * number) for number in range(1, 12)])
    bucket.upload(data, "data")
    packed = {"sequence_length": 12, "packing": "documents"}
    for name, options in (
        ("parts", packed),
        ("parts", {**packed, "packing": "masked_windows"}),
        ("megatron", packed),
        ("chats", {"sequence_length": 200}),
        ("pets", {"readers": 2}),
    ):
        for limit in (0, "1GB"):
            options |= {"batch_size": 4, "cache_limit": limit}
            assert_same_data(
                lambda root, name=name, given=options: jr.Stream(f"{root}/{name}", **given),
                bucket,
                tmp_path,
            )


@inside
def test_large_document_ends_are_mapped_from_a_checked_copy_or_refused(
    bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(remote, "_SMALL_UP_TO", 0)
    monkeypatch.setattr(remote, "_MOST_IN_MEMORY", 0)
    monkeypatch.setattr(token_source, "WHOLE_UP_TO", 1)  # So nothing is verified at the start.
    here = make_store(tmp_path, map(str, range(300)))
    bucket.upload(here, "store")
    options = {"batch_size": 4, "sequence_length": 9, "packing": "masked_windows"}
    there = functools.partial(jr.Stream, f"{bucket.url}/store", **options)
    take(there(cache_limit=0, packing="windows"), 1)
    with pytest.raises(jr.Refused, match=r"ends\.bin .* is an index .* Raise data\.cache_limit"):
        take(there(cache_limit=0), 1)
    for _ in range(2):
        assert_same_batches(there(cache_limit="1MB"), jr.Stream(here, **options), 3)
        (ends,) = (path for path in cache.folder().glob("*/data") if path.stat().st_size == 2400)
        with ends.open("r+b") as file:
            file.write(bytes(2400))


@inside
def test_a_pickled_store_keeps_its_limit_and_a_retired_source_is_not_copied(bucket, tmp_path):
    bucket.upload(make_store(tmp_path, map(str, range(99))), "store")
    options = {"batch_size": 4, "sequence_length": 9, "packing": "masked_windows"}
    source = StreamParts(jr.Stream(f"{bucket.url}/store", cache_limit=0, **options)).source
    np.testing.assert_equal(pickle.loads(pickle.dumps(source))[3], source[3])
    there, here = put_shards(bucket, tmp_path)
    take(jr.Stream(jr.Mixture({"old": there, "new": here}, {"old": 0, "new": 1}), **OPTIONS), 2)
    assert not cache.folder().exists()


@pytest.mark.full
@inside
def test_reader_processes_read_from_a_bucket(bucket, tmp_path):
    options = {**OPTIONS, "readers": 2, "reader_processes": True, "transform": jitter}
    own = [{"tokens": np.full(32, number, np.uint16)} for number in range(9)]
    there, here = put_shards(bucket, tmp_path)
    for wrap in (str, lambda name: jr.Mixture({"a": name, "b": own}, {"a": 3, "b": 1})):
        streams = (jr.Stream(wrap(name), cache_limit=0, **options) for name in (there, here))
        assert_same_batches(*streams, 3)


@on_both
@pytest.mark.parametrize("change", ["replaced", "deleted"])
@inside
def test_an_object_that_changes_stops_the_reading_and_is_named(bucket, tmp_path, change):
    there, here = put_shards(bucket, tmp_path)
    batches = iter(jr.Stream(there, cache_limit=0, **OPTIONS))
    expected = iter(jr.Stream(here, **OPTIONS))
    np.testing.assert_equal(next(batches), next(expected))
    if change == "replaced":
        bucket.put("shards/d.bin", bytes(4000))
    else:
        bucket.delete("shards/d.bin")
    with pytest.raises(jr.Refused, match=f"{there}/d.bin has changed"):  # noqa: PT012
        for _ in range(100):
            np.testing.assert_equal(next(batches), next(expected))


@also_on_s3_in_full
@inside
def test_a_change_is_noticed_behind_a_complete_copy(bucket, tmp_path, monkeypatch, said):
    monkeypatch.setattr(remote, "_LOOK_UP_SECONDS", 0.01)
    there, _ = put_shards(bucket, tmp_path)
    batches = iter(jr.Stream(there, **OPTIONS))
    until(lambda: next(batches) and any("is complete" in line for line in said))
    bucket.put("shards/a.bin", bytes(4000))
    with pytest.raises(jr.Refused, match=f"{there}/a.bin has changed .* was replaced"):
        until(lambda: not next(batches))


@also_on_s3_in_full
@inside
def test_throttling_errors_and_lost_replies_are_retried(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "_TIMEOUT_SECONDS", 1)
    there, here = put_shards(bucket, tmp_path)
    stream = jr.Stream(there, cache_limit=0, **OPTIONS)
    for action in (429, 503, 500, "lose", "hold"):
        bucket.fault("^read shards/", action, times=2)
    assert_same_batches(stream, jr.Stream(here, **OPTIONS), 3)
    assert len(bucket.struck()) == 10


@also_on_s3_in_full
@inside
def test_a_failure_that_lasts_is_named_and_a_later_try_goes_on(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "RETRY_SECONDS", 0.1)
    there, here = put_shards(bucket, tmp_path)
    batches = iter(jr.Stream(there, cache_limit=0, prefetch=0, **OPTIONS))
    for status, message in ((503, "HTTP 503.*of retries"), (403, "HTTP 403")):
        bucket.fault("^read shards/", status)
        with pytest.raises(jr.ReadFailed, match=f"Could not read {there}/.*{message}"):
            next(batches)
        bucket.heal()
    np.testing.assert_equal(next(batches), take(jr.Stream(here, **OPTIONS), 1)[0])


@also_on_s3_in_full
@inside
def test_what_has_no_ranges_is_copied_first_or_refused(bucket, tmp_path, monkeypatch, said):
    monkeypatch.setattr(whole_file, "_IN_MEMORY_UP_TO", 0)
    np.savez(tmp_path / "set.npz", x=np.arange(500))
    bucket.put("set.npz", (tmp_path / "set.npz").read_bytes())
    name = f"{bucket.url}/set.npz"
    for limit, why in ((0, "data.cache_limit is 0"), ("1kB", r"it does not fit data.cache_limit")):
        with pytest.raises(jr.Refused, match=f"{name} .* because {why}.* Raise data.cache_limit"):
            jr.Stream(name, batch_size=500, cache_limit=limit)
    for _ in range(3):
        stream = jr.Stream(name, batch_size=500, shuffle=False, cache_limit="1MB")
        assert take(stream, 1)[0]["x"].tolist() == list(range(500))
        if len(said) == 1:
            (copy,) = cache.folder().rglob("set.npz")
            copy.write_bytes(copy.read_bytes().replace(b"\x63\x01", b"\x63\x00"))
    assert ["is damaged" in line for line in said] == [False, True]


@inside
def test_a_run_says_which_way_it_reads(bucket, tmp_path, said):
    there, _ = put_shards(bucket, tmp_path)
    for limit in (0, "1kB", "1MB"):
        batches = iter(jr.Stream(there, cache_limit=limit, **OPTIONS))
        next(batches)
    until(lambda: len(said) == 4)
    take(jr.Stream(there, **OPTIONS), 1)
    what = f"{there}/a.bin and 2 more"
    assert said == [
        f"reading {what} (12.0 kB) in place, because data.cache_limit is 0",
        f"reading {what} (12.0 kB) in place, because it does not fit data.cache_limit (1.0 kB)",
        f"copying {what} (12.0 kB) to {cache.folder()} in the background",
        f"the copy of {what} is complete",
        f"reading {what} (12.0 kB) from its copy in {cache.folder()}",
    ]
