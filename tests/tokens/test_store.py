import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens import packing, source
from jaxresume.data.tokens.source import is_store, open_store
from jaxresume.errors import Refused
from tests.tokens.stores import contents, documents, make_store, word_tokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures/tokens-1"


def observe(name):
    packed, windows = open_store(name, 31, "documents"), open_store(name, 31)
    # Enough documents for patterns to repeat, gaps to be left, and the order to be a Feistel one.
    ends = np.cumsum(2 + np.arange(30_000) ** 2 % 1009 % 97 * (1 + np.arange(30_000) % 2))
    plan = packing.make_plan(ends, 129)
    pieces = packing.pieces(plan, ends, np.arange(len(plan)))
    used = pieces.lengths > 0
    large = [used.sum(axis=1), pieces.starts[used], pieces.lengths[used]]
    return {
        "tokens": documents(name),
        "content": [windows.content, packed.content],
        "packed": [packed.about(record) for record in range(len(packed))],
        "large plan": hashlib.sha256(np.concatenate(large).astype("<i8")).hexdigest(),
    }


def test_a_store_of_format_1_gives_the_records_that_it_always_gave():
    assert observe(str(FIXTURE / "store")) == json.loads((FIXTURE / "expected.json").read_text())


def test_the_same_text_still_gives_that_store(tmp_path):
    prepare([str(FIXTURE / "text.txt")], str(tmp_path / "store"), eval_fraction=0.2)
    assert contents(tmp_path / "store") == contents(FIXTURE / "store")


def test_windows_share_a_token_and_name_their_documents(tmp_path):
    windows = open_store(make_store(tmp_path, ["ab", "c", "defg"]), 3)
    assert list(windows[0]) == ["tokens"]
    assert [windows.about(record) for record in range(len(windows))] == [
        {"documents": [0, 1], "text": "ab<|endoftext|>c"},
        {"documents": [1, 2], "text": "c<|endoftext|>de"},
        {"documents": [2], "text": "efg<|endoftext|>"},
    ]


@pytest.mark.parametrize("file", ["tokens.bin", "ends.bin", "tokenizer.json"])
@pytest.mark.parametrize("how", ["is missing", "has . bytes, not", "does not match its checksum"])
def test_damage_is_refused(tmp_path, file, how):
    out = make_store(tmp_path, tokenizer=word_tokenizer(tmp_path / "words.json"))
    path = Path(out, file)
    content = path.read_bytes()
    path.unlink()
    if how != "is missing":
        path.write_bytes(content[:8] if "bytes" in how else content[::-1])
    with pytest.raises(Refused, match=f"{out} is damaged: {file} {how}"):
        open_store(out, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "format version 2"), ({"files": {}}, "damaged"), ({"fingerprint": ""}, "dam")],
)
def test_a_newer_or_altered_manifest_is_refused(tmp_path, change, message):
    path = Path(make_store(tmp_path), "token-store.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(Refused, match=message):
        open_store(str(path.parent), 4)


def test_content_samples_a_store_too_large_to_check_and_ignores_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "WHOLE_UP_TO", 0)
    out = make_store(tmp_path)
    copy = shutil.copytree(out, tmp_path / "copy")
    assert open_store(str(copy), 4).content == open_store(out, 4).content
    (copy / "tokens.bin").write_bytes((copy / "tokens.bin").read_bytes().upper())
    assert open_store(str(copy), 4).content != open_store(out, 4).content


def test_require_reads_the_tokens_only_if_the_vocabulary_is_too_large(tmp_path):
    windows = open_store(make_store(tmp_path), 4)
    with pytest.raises(Refused, match=r"holds 255, .*too small; the tokenizer bytes has 256"):
        windows.require("tokens", range(255), "too small")
    windows.stored = {"tokens": None}
    windows.require("tokens", range(256), "large enough")


@pytest.mark.parametrize("kind", ["windows", "documents"])
def test_a_pickle_holds_no_data(tmp_path, kind):
    original = open_store(make_store(tmp_path, map(str, range(5000))), 16, kind)
    expected = original.read(np.arange(9))
    pickled = pickle.dumps(original)
    assert len(pickled) < 2000
    np.testing.assert_equal(pickle.loads(pickled).read(np.arange(9)), expected)


def test_other_data_is_no_store(tmp_path):
    assert is_store(make_store(tmp_path))
    assert not any(is_store(str(tmp_path / name)) for name in ("", "in.jsonl", "*", "none"))
