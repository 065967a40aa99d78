"""Token files of other tools: the same tokens give the same batches."""

import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxresume as jr
from jaxresume.data.changes import watch
from jaxresume.data.digest import row_digests
from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.shards import ids
from tests.support.token_files import (
    FIXTURES,
    GPT2,
    LLAMA3,
    MEGATRON_CODES,
    batches,
    documents,
    flat,
    write_datatrove,
    write_llmc,
    write_megatron,
)
from tests.tokens.stores import WORDS, make_store, word_tokenizer
from tests.tokens.stores import documents as documents_in

WITH_DOCUMENTS = {
    "megatron": GPT2,
    "megatron-others/llama-3": LLAMA3,
    **{f"megatron-others/{name}": GPT2 for name in ("sentences", "items", "merged", "multimodal")},
    **{f"megatron-types/{dtype}": 100 for dtype in MEGATRON_CODES},
    **{f"datatrove-{kind}gpt-2": GPT2 for kind in ("", "megatron-")},
    **{f"datatrove-{kind}llama-3": LLAMA3 for kind in ("", "megatron-")},
}
WRITTEN = {"llmc-gpt-2": GPT2, "llmc-llama-3": LLAMA3, "modded-nanogpt": GPT2, **WITH_DOCUMENTS}


def as_windows(tokens, dtype, length=8):
    """The records that these tokens should give, made with no file and no reader."""
    starts = range(0, len(tokens) - length, length)
    return {"tokens": np.array([tokens[at : at + length + 1] for at in starts], dtype)}


def id_type(vocab_size):
    return "uint16" if vocab_size <= 2**16 else "uint32"


@pytest.mark.parametrize("name", WRITTEN)
def test_files_that_the_tools_wrote_give_their_tokens(name, caplog):
    expected = as_windows(flat(documents(WRITTEN[name])), id_type(WRITTEN[name]))
    assert batches(FIXTURES / name) == batches(expected)
    assert caplog.messages == []


@pytest.mark.parametrize("name", WITH_DOCUMENTS)
def test_files_that_the_tools_wrote_give_their_documents(name):
    packed = open_source(FIXTURES / name, 30, "documents")
    found = [
        row["tokens"][row["segments"] == segment].tolist()
        for row in packed
        for segment in range(1, row["segments"].max() + 1)
    ]
    assert sorted(found) == sorted(each.tolist() for each in documents(WITH_DOCUMENTS[name]))


def test_the_writers_of_these_tests_write_what_the_tools_do(tmp_path):
    write_llmc(tmp_path / "a.bin", flat(documents(GPT2))[:50])
    write_llmc(tmp_path / "b.bin", flat(documents(LLAMA3))[:50], "uint32")
    write_datatrove(tmp_path / "c.ds", documents(LLAMA3)[:5], "uint32")
    same = {
        "a.bin": "llmc-gpt-2/train_000000.bin",
        "b.bin": "llmc-llama-3/train_000000.bin",
        "c.ds": "datatrove-llama-3/00000_unshuffled.ds",
        "c.ds.index": "datatrove-llama-3/00000_unshuffled.ds.index",
    }
    for dtype in MEGATRON_CODES:
        write_megatron(tmp_path / dtype, documents(100), dtype)
        same |= {dtype + end: f"megatron-types/{dtype}{end}" for end in (".bin", ".idx")}
    for mine, theirs in same.items():
        assert (tmp_path / mine).read_bytes() == (FIXTURES / theirs).read_bytes(), mine


def test_every_way_to_name_megatron_files(tmp_path):
    shutil.copytree(FIXTURES / "megatron", tmp_path, dirs_exist_ok=True)
    for end in (".bin", ".idx"):
        shutil.copy(
            FIXTURES / f"megatron-others/empty{end}", tmp_path / f"web_00_text_document{end}"
        )
    # What Megatron leaves behind when it trains on them, in an old and in a new version.
    np.save(tmp_path / "web_0_text_document_train_indexmap_9ns_8sl_1s_doc_idx.npy", np.arange(5))
    (cache := tmp_path / "web_0_text_document/cache/GPTDataset_indices").mkdir(parents=True)
    np.save(cache / "5f-GPTDataset-train-shuffle_index.npy", np.arange(5))
    (cache / "5f-GPTDataset-train-description.txt").write_text("{}")
    (tmp_path / "README.md").write_text("Notes.")
    both = batches(as_windows(flat(documents(GPT2)), "uint16"))
    for name in ("", "*", "*.bin", "*.idx", "web_*_text_document", "**/*.bin"):
        assert batches(f"{tmp_path}/{name}") == both, name
    first = batches(as_windows(flat(documents(GPT2)[:5]), "uint16"))
    for end in ("", ".bin", ".idx", ".*"):
        assert batches(f"{tmp_path}/web_0_text_document{end}") == first, end


def write_corpus(folder, kind, parts, types):
    """`parts` has the documents of each shard. Returns the options that read it."""
    for number, (part, dtype) in enumerate(zip(parts, types, strict=False)):
        path, wide = folder / f"shard_{number:02d}", "uint16" if types[0] == "uint16" else "uint32"
        if kind == "npy":
            np.save(path, flat(part).astype(dtype))
        elif kind == "bare":
            flat(part).astype(wide).tofile(f"{path}.bin")
        elif kind == "llmc":
            write_llmc(f"{path}.bin", flat(part), wide)
        elif kind == "datatrove":
            write_datatrove(f"{path}.ds", part, wide)
        else:
            write_megatron(path, part, dtype if dtype in MEGATRON_CODES else "float32")
    return {"format": wide} if kind == "bare" else {}


@st.composite
def corpora(draw):
    vocab_size = draw(st.sampled_from([GPT2, LLAMA3]))
    lengths = draw(st.lists(st.integers(0, 20), min_size=1, max_size=12))
    tokens = np.random.default_rng(draw(st.integers(0, 99))).integers(0, vocab_size, sum(lengths))
    every = [*np.split(tokens, np.cumsum(lengths)[:-1]), np.full(12, vocab_size - 1)]
    cuts = [0, *sorted(draw(st.lists(st.integers(0, len(every)), max_size=6))), len(every)]
    types = ["int32", "int64", "uint32", ">i4", "uint64", *(["uint16"] * 3 * (vocab_size == GPT2))]
    return (
        every,
        [every[start:stop] for start, stop in itertools.pairwise(cuts)],
        draw(st.lists(st.sampled_from(types), min_size=7, max_size=7)),
        vocab_size,
    )


@settings(max_examples=20)
@given(corpora(), st.integers(1, 11), st.booleans())
def test_neither_the_format_nor_the_cuts_change_a_batch(tmp_path_factory, corpus, length, mapped):
    every, parts, types, vocab_size = corpus
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watch, "SMALL_UP_TO", 0 if mapped else watch.SMALL_UP_TO)
        for kind in ("npy", "bare", "llmc", "megatron", "datatrove"):
            folder = tmp_path_factory.mktemp(kind)
            options = write_corpus(folder, kind, parts, types)
            stored = {np.dtype(t).name for t, p in zip(types, parts, strict=False) if flat(p).size}
            dtype = stored.pop() if kind == "npy" and len(stored) == 1 else id_type(vocab_size)
            np.save(
                one_file := tmp_path_factory.mktemp("one") / "all.npy", flat(every).astype(dtype)
            )
            source = open_source(folder, length, **options)
            expected, rows = as_windows(flat(every), dtype, length), np.arange(len(source))
            found = source.read(rows)
            np.testing.assert_array_equal(found["tokens"], expected["tokens"], strict=True)
            assert (row_digests(found, rows) == row_digests(expected, rows)).all()
            assert fingerprint(source) == fingerprint(open_source(one_file, length))


@pytest.mark.parametrize("packing", ["windows", "masked_windows", "documents"])
def test_a_token_store_and_its_documents_in_other_formats_give_the_same_batches(tmp_path, packing):
    words = [*WORDS, *(f"w{number}" for number in range(300))]
    texts = [" ".join(words[-1 - 7 * n :][: 1 + n * n % 23]) for n in range(40)]
    tokenizer = word_tokenizer(tmp_path / "tokenizer.json", words)
    store = make_store(tmp_path, texts, tokenizer=tokenizer, end_of_text="</s>")
    every, expected = documents_in(store), batches(store, packing=packing)
    parts = [every[:3], [], [[], *every[3:30]], every[30:]]
    for kind in ("megatron", "datatrove"):
        (folder := tmp_path / kind).mkdir()
        write_corpus(folder, kind, parts, ["int32", "int32", "uint16", "int64"])
        assert batches(folder, packing=packing) == expected


def test_wide_ids_that_are_too_many_to_scan_come_as_uint32(monkeypatch):
    monkeypatch.setattr(ids, "SCANNED_UP_TO", 100)
    expected = as_windows(flat(documents(100)), "uint32")
    assert batches(FIXTURES / "megatron-types/int64") == batches(expected)


def test_one_large_id_at_the_very_end_is_found(tmp_path):
    write_llmc(tmp_path / "a.bin", [*[7] * 30_000, 2**16], "uint32")
    assert open_source(tmp_path / "a.bin", 30_000)[0]["tokens"][-1] == 2**16


def test_npy_files_are_columns_until_tokens_are_asked_for(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    np.save(tmp_path / "b.npy", np.arange(9, 18))
    assert open_source(tmp_path)[1] == {"a": 1, "b": 10}
    assert open_source(tmp_path, 5)[1]["tokens"].tolist() == [5, 6, 7, 8, 9, 10]
    assert open_source(f"{tmp_path}/b*", 5)[0]["tokens"].tolist() == [9, 10, 11, 12, 13, 14]
    np.save(tmp_path / "c.npy", [])
    assert len(open_source(tmp_path, 5)) == 3
    with pytest.raises(jr.Refused, match=r"equally long.*set data\.sequence_length"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    "columns",
    [
        {"tokens": np.ones((4, 6), int), "segments": np.ones((4, 6), int)},
        {"x": np.arange(9), "y": np.arange(9)},
        {"inputs": np.ones((4, 5), int), "targets": np.ones((4, 5), int)},
        {"features": np.ones(9), "labels": np.arange(9)},
        {"ids": np.ones((4, 6), int), "labels": np.arange(4)},
    ],
)
def test_what_cannot_be_shards_stays_columns_with_a_sequence_length(tmp_path, columns):
    for key, column in columns.items():
        np.save(tmp_path / key, column)
    assert open_source(tmp_path, 5)[0].keys() == columns.keys()


def test_the_rows_of_shards_with_two_axes_are_the_records(tmp_path):
    rows = np.arange(90).reshape(10, 9) * 700
    for number, (part, dtype) in enumerate(zip(np.split(rows, [3, 3]), "HH>", strict=True)):
        (tmp_path / str(number)).mkdir()
        np.save(tmp_path / f"{number}/tokens.npy", part.astype(">i8" if dtype == ">" else dtype))
    assert batches(tmp_path) == batches({"tokens": rows.astype("uint16")})


def test_a_changed_shard_is_named_and_gives_no_batch(tmp_path):
    shutil.copytree(FIXTURES / "megatron", tmp_path, dirs_exist_ok=True)
    stream = iter(
        jr.Stream(tmp_path, batch_size=12, sequence_length=8, packing="documents", prefetch=0)
    )
    next(stream)
    np.zeros(43, "uint16").tofile(tmp_path / "web_0_text_document.bin")
    with pytest.raises(jr.Refused, match=r"web_0_text_document\.bin has changed"):
        next(stream)


def test_other_tokens_or_other_documents_are_other_data(tmp_path):
    def packed(parts):
        return fingerprint(open_source(write_megatron(tmp_path / "a", parts), 8, "documents"))

    tokens = np.arange(300_000) % GPT2
    before = packed(np.split(tokens, 10_000))
    assert packed(np.split(tokens, 10_000)) == before
    assert packed(np.split(tokens, [29, *range(60, 300_000, 30)])) != before
    tokens[1100] += 1
    assert packed(np.split(tokens, 10_000)) != before
