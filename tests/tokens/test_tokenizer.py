import json
import os
import sys

import pytest

from jaxresume.data.tokens.pretrained import load_tokenizer
from jaxresume.data.tokens.source import open_store
from jaxresume.data.tokens.tokenizer import BYTES
from jaxresume.errors import Refused
from tests.tokens.stores import WORDS, documents, make_store, word_tokenizer, write


def test_bytes():
    assert BYTES.encode("é!") == [0xC3, 0xA9, 0x21]
    assert BYTES.decode([0xA9, 0x21, BYTES.end_of_text]) == "\ufffd!<|endoftext|>"


def test_a_store_has_its_tokenizer_and_ignores_its_padding_and_truncation(tmp_path):
    name = word_tokenizer(tmp_path / "words.json")
    out = make_store(tmp_path, tokenizer=name)
    os.remove(name)
    assert documents(out) == [[1, 2, 3, 8], [0, 0, 0, 0, 8], [4, 1, 5, 8]]
    source = open_store(out, 3)
    assert source.tokenizer.encode("the cat sat on") == [1, 2, 3, 4]
    assert source.about(0)["text"].replace(" ", "") == "thecatsat</s>"


def test_training_needs_no_tokenizers_package(tmp_path, monkeypatch):
    out = make_store(tmp_path, tokenizer=word_tokenizer(tmp_path / "unseen.json"))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    source = open_store(out, 3, "documents")
    assert (source.tokenizer.vocab_size, source[0]["tokens"].shape) == (9, (4,))
    with pytest.raises(Refused, match=r"needs tokenizers.*\[text\]"):
        make_store(tmp_path / "b", tokenizer=word_tokenizer(tmp_path / "other.json"))


@pytest.mark.parametrize("size", [256, 257, 65_537])
def test_the_largest_id_survives(tmp_path, size):
    words = [*WORDS, *map(str, range(len(WORDS), size))]
    name = word_tokenizer(tmp_path / "words.json", words)
    assert documents(make_store(tmp_path, [words[-1]], tokenizer=name)) == [[size - 1, 8]]


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"eos_token": "<stop>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<stop>"}}),
        ("config.json", {"eos_token_id": 7}),
    ],
)
def test_a_folder_names_its_end_of_text(tmp_path, file, settings):
    word_tokenizer(tmp_path / "tokenizer.json")
    write(tmp_path / file, json.dumps(settings))
    assert load_tokenizer(str(tmp_path)).end_of_text == 7
    assert load_tokenizer(str(tmp_path), "mat").end_of_text == 5


def test_the_fingerprint_follows_the_meaning_of_the_ids(tmp_path):
    first = load_tokenizer(word_tokenizer(tmp_path / "a.json"))
    spaced = write(tmp_path / "b.json", json.dumps(json.loads(first.json), indent=2))
    swapped = word_tokenizer(tmp_path / "c.json", [WORDS[0], "cat", "the", *WORDS[3:]])
    assert load_tokenizer(spaced).fingerprint == first.fingerprint
    assert load_tokenizer(swapped).fingerprint != first.fingerprint


def test_what_is_no_tokenizer_is_refused(tmp_path):
    cases = {
        str(tmp_path / "none"): "No such tokenizer",
        str(tmp_path): "Found no tokenizer.json",
        write(tmp_path / "a.json", "{}"): "no Hugging Face tokenizer",
        word_tokenizer(tmp_path / "b.json", WORDS[:-1]): "--end-of-text",
    }
    for name, message in cases.items():
        with pytest.raises(Refused, match=message):
            load_tokenizer(name)


@pytest.mark.full
def test_gpt2_by_name(tmp_path):
    out = make_store(tmp_path, ["Hello world"], tokenizer="openai-community/gpt2")
    assert documents(out) == [[15496, 995, 50256]]
    distilled = load_tokenizer("distilbert/distilgpt2")
    assert open_store(out, 2).tokenizer.fingerprint == distilled.fingerprint
