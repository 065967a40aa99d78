"""A chat store's files, its records, and a run on them.

`python -m tests.tokens.test_chat_store` wrote the fixture. It is never written again.
"""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens.source import open_store
from jaxresume.errors import Refused
from jaxresume.storage import documents, files
from jaxresume.tasks.data import TaskData
from jaxresume.tools.records import records
from tests.tokens.chats import TEMPLATES, make_chat_store, tokens_and_masks, turns
from tests.tokens.stores import contents, make_store

FIXTURE = Path(__file__).parents[1] / "fixtures/tokens-2"
# With the template "brackets", each has 12 tokens more than its answer has letters.
LENGTHS = [13, 14, 16, 20, 20, 27, 40, 41, 42, 60]


@pytest.fixture
def chats(tmp_path):
    conversations = [turns("", "abcdefghij"[at] * (n - 12)) for at, n in enumerate(LENGTHS)]
    return make_chat_store(tmp_path, conversations, TEMPLATES["brackets"])


def observe(name):
    source = open_store(name, 127)
    return {"content": source.content, "records": list(map(source.about, range(len(source))))}


def prepare_fixture(out):
    prepare(["chats.jsonl"], str(out), chat=True, tokenizer="tokenizer", eval_fraction=0.2)


def test_a_store_of_format_2_gives_the_records_that_it_always_gave():
    assert observe(str(FIXTURE / "store")) == json.loads((FIXTURE / "expected.json").read_text())


def test_the_same_conversations_still_give_that_store(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURE)
    prepare_fixture(tmp_path / "store")
    assert contents(tmp_path / "store") == contents(FIXTURE / "store")


@pytest.mark.parametrize("file", ["prepare.json", "train/token-store.json"])
def test_a_reader_of_format_1_refuses_it(file):
    with pytest.raises(Refused, match=r"format version 2.*Upgrade"):
        documents.read(files.Path(FIXTURE / "store" / file), newest=1)


@pytest.mark.parametrize("file", ["mask.bin", "chat.json"])
def test_a_damaged_mask_or_template_is_refused(chats, file):
    path = Path(chats, file)
    content = path.read_bytes()
    path.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(Refused, match=f"{file} does not match its checksum"):
        open_store(chats, 64)
    path.unlink()
    with pytest.raises(Refused, match=f"{file} is missing"):
        open_store(chats, 64)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(format=1),
        lambda manifest: manifest.update(format=3),
        lambda manifest: manifest.pop("chat"),
        lambda manifest: manifest["chat"].update(longest=9),
        lambda manifest: manifest["files"].pop("mask.bin"),
        lambda manifest: manifest["files"]["chat.json"].update(sha256=""),
    ],
)
def test_an_altered_manifest_is_refused(chats, change):
    path = Path(chats, "token-store.json")
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(Refused, match="damaged"):
        open_store(chats, 64)


def test_the_same_tokens_with_another_mask_or_template_are_other_data(tmp_path):
    messages, template = turns("q", "a", "r", "b"), TEMPLATES["plain"]
    weighted = [messages[0], {**messages[1], "weight": 0}, *messages[2:]]
    cases = {
        "a": (messages, template),
        "b": (weighted, template),
        "c": (messages, template + "{##}"),
    }
    stores = [make_chat_store(tmp_path / name, [x], source) for name, (x, source) in cases.items()]
    assert len({str(tokens_and_masks(name)[0][0]) for name in stores}) == 1
    assert len({open_store(name, 128).content["store:tokens"] for name in stores}) == 3


@pytest.mark.parametrize("length", [12, 19, 39, 40, 59, 400])
def test_each_conversation_that_fits_comes_once_and_whole(chats, logged, length):
    found = []
    for batch in jr.Stream(chats, batch_size=1, epochs=1, sequence_length=length):
        tokens, segments, positions, mask = (
            batch[key][0] for key in ("tokens", "segments", "positions", "loss_mask")
        )
        assert len(tokens) == length + 1
        assert not mask[segments == 0].any()
        for segment in range(1, segments.max() + 1):
            own = segments == segment
            assert positions[own].tolist() == list(range(own.sum()))
            found.append((tokens[own].tolist(), mask[own].tolist()))
    everything = tokens_and_masks(chats)
    assert [len(tokens) for tokens, _ in everything] == LENGTHS
    assert sorted(found) == sorted(x for x in everything if len(x[0]) <= length + 1)
    if too_long := len(LENGTHS) - len(found):
        (warning,) = logged
        assert f"left out {too_long} of 10 conversations" in warning
        assert "sequence_length of 59 would keep all" in warning
    else:
        assert not logged


def test_a_length_that_none_fits_is_refused_with_those_that_would_do(chats):
    with pytest.raises(Refused, match="of 59 would keep all, 19 half of them, and 12 the shortest"):
        open_store(chats, 11)


def test_a_pickle_gives_the_same_records(chats):
    source = open_store(chats, 64)
    np.testing.assert_equal(pickle.loads(pickle.dumps(source))[1], source[1])


@pytest.mark.parametrize(("packing", "warns"), [("documents", False), ("masked_windows", True)])
def test_a_packing_that_cannot_apply_is_reported(chats, logged, packing, warns):
    jr.Stream(chats, batch_size=1, packing=packing)
    assert ["has no effect on a chat store" in line for line in logged] == [True] * warns


@pytest.mark.parametrize("packing", ["windows", "masked_windows", "documents"])
def test_in_a_mixture_all_plain_tokens_count(tmp_path, chats, packing):
    plain = make_store(tmp_path, ["Z" * 50] * 9, tokenizer=str(tmp_path / "tokenizer"))
    mixture = jr.Mixture({"a": plain, "b": chats}, {"a": 1, "b": 1})
    batch = next(iter(jr.Stream(mixture, batch_size=8, sequence_length=64, packing=packing)))
    tokenizer = TaskData("", open_store(plain, 64), open_store(chats, 64)).tokenizer()
    assert tokenizer.chat
    is_plain = (batch["tokens"] == tokenizer.encode("Z")[0]).any(axis=1)
    assert is_plain.sum() == 4
    all_count = (batch["loss_mask"] == (batch["segments"] > 0)).all(axis=1)
    assert all_count.tolist() == is_plain.tolist()
    assert batch["segments"][:, 0].tolist() == [1] * 8
    assert batch["positions"][:, :3].tolist() == [[0, 1, 2]] * 8 or packing == "masked_windows"


def test_stores_of_two_templates_are_refused(tmp_path, chats):
    other = make_chat_store(tmp_path / "other", [turns("q", "a")])
    with pytest.raises(Refused, match="different chat templates"):
        TaskData("", open_store(chats, 64), open_store(other, 64)).tokenizer()


@pytest.mark.full
def test_a_run_reports_what_it_leaves_out_and_shows_its_records(tmp_path, chats, caplog):
    config = {
        "run_dir": str(tmp_path / "run"),
        "task": {"name": "gpt", "layers": 1, "heads": 1, "width": 8},
        "data": {"train": chats, "sequence_length": 12, "batch_size": 4, "packing": "windows"},
        "train": {"steps": 1},
    }
    jr.train(config)
    assert "left out 9 of 10 conversations" in caplog.text
    assert "data.packing windows has no effect on a chat store" in caplog.text
    (row,) = records(config["run_dir"], 1).rows
    assert (row["conversations"], row["tokens"], row["counted_tokens"]) == ([0], 13, 3)
    assert (row["text"], row["counted_text"]) == ("<s>[Q]  [/Q] a</s>", [" a</s>"])


if __name__ == "__main__":
    from tests.tokens.chats import chat_tokenizer, lines
    from tests.tokens.stores import write

    chat_tokenizer(FIXTURE / "tokenizer")
    os.chdir(FIXTURE)
    pairs = [(f"Count to {n}.", " ".join("123456789"[:n])) for n in range(1, 10)]
    write(Path("chats.jsonl"), lines([*(turns(*x) for x in pairs), turns(*pairs[0], *pairs[1])]))
    prepare_fixture("store")
    write(Path("expected.json"), json.dumps(observe("store"), indent=1) + "\n")
