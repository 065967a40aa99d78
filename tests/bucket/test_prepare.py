"""`prepare` from a bucket and into one, with no copy on the disk."""

import json
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens.source import open_store
from jaxresume.errors import ReadFailed, Refused, SaveFailed
from jaxresume.storage.bucket import Bucket
from tests.support.bucket import inside, on_both
from tests.tokens.corpora import (
    DOCUMENTS,
    FILES,
    HALTING,
    assert_same_batches,
    many_files,
    one_file,
    small_limits,
)
from tests.tokens.stores import contents, texts_in


@pytest.mark.parametrize(
    "bucket", ["gs", pytest.param("s3", marks=pytest.mark.full)], indirect=True
)
@inside
def test_parts_from_a_bucket_into_a_bucket(bucket, tmp_path):
    names = ["a.jsonl", "a.jsonl.gz", "groups.parquet", "lines.txt"]
    for name in names:
        one_file(tmp_path / "in", name)
    bucket.upload(tmp_path / "in", "in")
    inputs, out = [f"{bucket.url}/in"], f"{bucket.url}/out"
    prepare([str(tmp_path / "in")], str(tmp_path / "local"), eval_fraction=0.2)
    whole = prepare(inputs, str(tmp_path / "whole"), eval_fraction=0.2)
    assert contents(tmp_path / "whole") == contents(tmp_path / "local")
    prepare(inputs, out, shard="1/2", eval_fraction=0.2, workers=2)
    with pytest.raises(Refused, match="lacks part 0 of 2"):
        open_store(out, 9)
    last = prepare(inputs, out, shard="0/2", eval_fraction=0.2)
    assert last.part.whole.fingerprint == whole.fingerprint
    assert not contents(tmp_path / "cache")
    assert_same_batches(tmp_path / "whole/eval", f"{out}/eval", ["masked_windows", "documents"])
    bucket.put("in/lines.txt", FILES["lines.txt"][0].replace("105 ", "150 ").encode())
    with pytest.raises(Refused, match=r"other content \(lines\.txt"):
        prepare(inputs, out, shard="0/2", eval_fraction=0.2)


@pytest.mark.parametrize("kind", ["a.jsonl", "groups.parquet", "many"])
@inside
def test_a_part_downloads_only_its_share(bucket, tmp_path, monkeypatch, kind):
    if kind == "many":
        many_files(tmp_path, 20)
    elif kind == "a.jsonl":
        (tmp_path / "in").mkdir()
        (tmp_path / "in/a.jsonl").write_text(FILES[kind][0] * 100)
    else:
        (tmp_path / "in").mkdir()
        table, plain = pa.table({"text": DOCUMENTS * 100}), {"compression": None}
        pq.write_table(table, tmp_path / "in/a.parquet", 1000, use_dictionary=False, **plain)
    bucket.upload(tmp_path / "in", "in")
    fetched, read_part = [], Bucket.read_part

    def counted(*arguments):
        fetched.append(len(content := read_part(*arguments)))
        return content

    monkeypatch.setattr(Bucket, "read_part", counted)
    made = prepare([f"{bucket.url}/in"], str(tmp_path / "out"), shard="2/4")
    size = sum(map(len, contents(tmp_path / "in").values()))
    assert made.documents
    assert 0.2 * size < sum(fetched) < 0.35 * size


@inside
def test_a_failed_upload_is_reported_and_loses_only_that_segment(
    bucket, tmp_path, monkeypatch, said
):
    small_limits(monkeypatch)
    inputs, out = many_files(tmp_path, 3), f"{bucket.url}/out"
    bucket.fault("write out/part-00000/00002.ends.bin", 403)
    with pytest.raises(SaveFailed, match=f"Could not write to {out}"):
        prepare(inputs, out)
    bucket.heal()
    prepare(inputs, out)
    assert said[0].startswith("going on after")
    assert texts_in(out) == DOCUMENTS


@pytest.mark.parametrize("name", ["a.jsonl.gz", "groups.parquet"])
@inside
def test_a_failed_request_is_not_taken_for_damaged_input(bucket, tmp_path, name):
    content = FILES[name][0]
    bucket.put(name, content * 100 if name.endswith("gz") else content)
    bucket.fault(f"read {name}", 403, after=2)
    with pytest.raises(ReadFailed, match=f"Could not read {bucket.url}/{name}"):
        prepare([f"{bucket.url}/{name}"], str(tmp_path / "out"), shard="0/2")


@on_both
@pytest.mark.full
@pytest.mark.process
def test_another_machine_goes_on_after_a_kill_and_a_second_writer_is_refused(
    bucket, tmp_path, processes
):
    inputs = many_files(tmp_path, 3)
    command = ["prepare", *inputs, "--out", f"{bucket.url}/out", "--json", "--workers", 2]
    first = processes.python("-c", HALTING, 4, *command, **bucket.options)
    first.until(lambda: "halted" in first.out)
    rival = processes.jaxresume(*command, **bucket.options).ends(2)
    assert f"being prepared by process {first.popen.pid}" in rival.err
    first.send(signal.SIGKILL).ends(-signal.SIGKILL)
    bucket.age("out/unfinished-00000/lease.json")
    env = {**bucket.options["env"], "XDG_CACHE_HOME": str(tmp_path / "other")}
    second = processes.jaxresume(*command, **{**bucket.options, "env": env}).ends(0)
    assert "going on after" in second.err
    whole = prepare(inputs, str(tmp_path / "whole"))
    assert json.loads(second.out)["fingerprint"] == whole.fingerprint
    assert not bucket.objects("out/unfinished")
    assert texts_in(bucket.download("out", tmp_path / "copy")) == DOCUMENTS
