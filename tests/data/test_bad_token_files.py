"""Token files that are damaged, mixed or named wrongly."""

import os
import shutil
import struct

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.files import open_source
from tests.support.token_files import FIXTURES, batches, write_llmc, write_megatron

LLMC, BIN, IDX = "train_000001.bin", "web_1_text_document.bin", "web_1_text_document.idx"
DS = "00001_unshuffled.ds"


def cut(count):
    return lambda path: os.truncate(path, path.stat().st_size - count)


def cut_to(size):
    return lambda path: os.truncate(path, size)


def extend(path):
    path.write_bytes(path.read_bytes() + b"\0\0")


def put(at, content):
    def change(path):
        with path.open("r+b") as file:
            file.seek(at)
            file.write(content)

    return change


def copy_of(name):
    return lambda path: shutil.copy(FIXTURES / name, path)


@pytest.mark.parametrize(
    ("corpus", "file", "spoil", "message"),
    [
        ("llmc-gpt-2", LLMC, cut(2), "1146 bytes, .* 62 uint16 tokens .* cut short"),
        ("llmc-gpt-2", LLMC, cut_to(8), "cut short inside its header"),
        ("llmc-gpt-2", LLMC, cut_to(0), "is not. It is empty"),
        ("llmc-gpt-2", LLMC, extend, "more than those tokens"),
        ("llmc-gpt-2", LLMC, put(4, b"\2"), "version 2"),
        ("llmc-gpt-2", LLMC, put(8, struct.pack("<i", -1)), "-1 uint16 tokens"),
        ("llmc-gpt-2", LLMC, copy_of(f"llmc-llama-3/{LLMC}"), "of uint16 tokens, but"),
        ("llmc-gpt-2", LLMC, copy_of(f"megatron/{BIN}"), "one format"),
        ("llmc-gpt-2", "a.txt", lambda path: path.write_text("text"), "one format"),
        ("llmc-gpt-2", "a.npy", lambda path: np.save(path, np.arange(99)), "one format"),
        ("megatron", BIN, cut(2), "cut short"),
        ("megatron", BIN, extend, "more than those tokens"),
        ("megatron", BIN, os.remove, "tokens are missing"),
        ("megatron", IDX, cut(1), "cut short"),
        ("megatron", IDX, cut_to(20), "cut short"),
        ("megatron", IDX, cut_to(0), "does not begin like"),
        ("megatron", IDX, put(9, b"\2"), "version 2"),
        ("megatron", IDX, put(17, b"\x09"), "type code 9"),
        ("megatron", IDX, put(18, b"\xff" * 8), "but its header implies"),
        ("megatron", IDX, put(0, b"TNTIDX\0\0"), "dataset-impl mmap"),
        ("megatron", IDX, copy_of("megatron/web_0_text_document.idx"), "more than those tokens"),
        ("megatron", LLMC, copy_of(f"llmc-gpt-2/{LLMC}"), "one format"),
        ("megatron", "a.npy", lambda path: np.save(path, np.arange(99)), "one format"),
        ("datatrove-gpt-2", DS, cut(2), "cut short"),
        ("datatrove-gpt-2", f"{DS}.index", cut(8), "cut short"),
        ("datatrove-gpt-2", f"{DS}.index", cut(3), "cut short"),
        ("datatrove-llama-3", DS, cut(2 * 69), "of uint32 tokens, but"),
    ],
)
def test_a_bad_file_is_named_at_the_start(tmp_path, corpus, file, spoil, message):
    shutil.copytree(FIXTURES / corpus, tmp_path, dirs_exist_ok=True)
    spoil(tmp_path / file)
    with pytest.raises(jr.Refused, match=message) as refusal:
        jr.Stream(f"{tmp_path}/*", batch_size=1, sequence_length=8)
    assert file in str(refusal.value)


@pytest.mark.parametrize(
    ("corpus", "file", "at"),
    [("megatron", IDX, 34), ("megatron", IDX, 126), ("datatrove-gpt-2", f"{DS}.index", 0)],
    ids=["a length", "a boundary", "an end"],
)
def test_damaged_documents_are_refused(tmp_path, corpus, file, at):
    shutil.copytree(FIXTURES / corpus, tmp_path, dirs_exist_ok=True)
    put(at, b"\x77")(tmp_path / file)
    with pytest.raises(jr.Refused, match=f"{file} is damaged"):
        open_source(tmp_path, 8, "documents")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(20), "holds float64"),
        (np.ones((4, 5), int), "All must be flat"),
        (np.ones((4, 5, 2), int), "Save a flat array"),
        (np.array([1, 2, -3], "int32"), "holds -3 as its token number 2"),
        (np.array([2**32]), "holds 4294967296 as its token number 0"),
    ],
)
def test_a_npy_shard_that_holds_no_token_ids(tmp_path, array, message):
    np.save(tmp_path / "shard_0.npy", np.arange(20, dtype="uint16"))
    np.save(tmp_path / "shard_1.npy", array)
    with pytest.raises(jr.Refused, match=rf"shard_1\.npy.* {message}"):
        batches(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(cut(1), "cut short"), (cut_to(40), "cut short"), (cut_to(0), "empty"), (extend, "more than")],
)
def test_a_npy_shard_that_is_not_whole(tmp_path, spoil, message):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.arange(20))
    spoil(tmp_path / "1.npy")
    with pytest.raises(jr.Refused, match=rf"1\.npy.* {message}"):
        batches(tmp_path)


@pytest.mark.parametrize(("dtype", "bad"), [("int16", -1), ("float32", 0.5), ("float64", np.nan)])
@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_a_value_that_is_no_id_is_refused_and_not_wrapped(tmp_path, dtype, bad, packing):
    write_megatron(tmp_path / "a", [np.arange(20)], dtype)
    write_megatron(tmp_path / "b", [[1, 2], [3, bad, 5], np.arange(20)], dtype)
    with pytest.raises(jr.Refused, match=rf"b\.bin holds {bad} as its token number 3\."):
        batches(tmp_path, packing=packing)


@pytest.mark.parametrize(
    ("corpus", "right", "wrong"),
    [
        ("llmc-gpt-2", "uint16", "uint32"),
        ("llmc-llama-3", "uint32", "uint16"),
        ("megatron-others/llama-3.bin", "uint32", "uint16"),
        ("megatron", "uint16", "bytes"),
    ],
)
def test_a_format_must_agree_with_the_header(corpus, right, wrong, caplog):
    assert batches(FIXTURES / corpus, format=right) == batches(FIXTURES / corpus)
    assert caplog.messages == []
    with pytest.raises(jr.Refused, match=f"format is {wrong}, but the header or index says"):
        batches(FIXTURES / corpus, format=wrong)


def test_bare_shards_leave_out_notes_but_no_other_shard(tmp_path):
    np.arange(20, dtype="uint16").tofile(tmp_path / "a.npy")
    (tmp_path / "README.md").write_text("Notes.")
    assert len(open_source(tmp_path, 8, format="uint16")) == 2
    np.arange(20, dtype="uint16").tofile(tmp_path / "b.bin")
    with pytest.raises(jr.Refused, match=r"b\.bin is not"):
        open_source(tmp_path, 8, format="uint16")
    (tmp_path / "a.npy").rename(tmp_path / "a.bin")
    assert len(open_source(tmp_path, 8, format="uint16")) == 4


def test_shards_with_no_documents_or_no_tokens(tmp_path):
    with pytest.raises(jr.Refused, match="no documents to pack"):
        open_source(FIXTURES / "llmc-gpt-2", 8, "documents")
    with pytest.raises(jr.Refused, match="shards are empty"):
        open_source(write_llmc(tmp_path / "a.bin", []))
    with pytest.raises(jr.Refused, match=r"No such file or folder: \S*/web\.$"):
        open_source(tmp_path / "web")


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_ids_beyond_the_vocabulary_are_refused_before_the_first_step(run_dir, packing):
    data = {"train": FIXTURES / "megatron", "batch_size": 4, "sequence_length": 8}
    config = {"run_dir": run_dir, "task": {"name": "gpt"}, "data": data, "train": {"steps": 1}}
    with pytest.raises(jr.Refused, match=r"holds 50256, outside 0\.\.255: task\.vocab_size"):
        jr.train(config, [f"data.packing={packing}"])
