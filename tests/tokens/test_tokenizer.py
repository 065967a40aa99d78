import json
import os
import sys

import pytest
import tokenizers
from tokenizers import processors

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


def test_bos_is_added_when_asked_for_and_missed_aloud_when_not(tmp_path, logged):
    name, texts = word_tokenizer(tmp_path / "words.json"), ["the cat", "[CLS] sat"]
    with_bos = make_store(tmp_path / "a", texts, tokenizer=name, add_bos=True)
    assert (documents(with_bos), logged) == ([[6, 1, 2, 8], [6, 3, 8]], [])
    assert documents(make_store(tmp_path / "b", texts, tokenizer=name)) == [[1, 2, 8], [6, 3, 8]]
    assert "'[CLS]'" in logged[0]
    assert "--add-bos" in logged[0]
    with pytest.raises(Refused, match="made with --add-bos"):
        make_store(tmp_path / "a", texts, tokenizer=name)
    with pytest.raises(Refused, match="made with no --add-bos"):
        make_store(tmp_path / "b", texts, tokenizer=name, add_bos=True)


TEMPLATE = processors.TemplateProcessing(
    single="[CLS] <stop> $A </s>", special_tokens=[("[CLS]", 6), ("<stop>", 7), ("</s>", 8)]
)
PROCESSORS = {
    "template": TEMPLATE,
    "as in Llama 3": processors.Sequence([processors.ByteLevel(), TEMPLATE]),
    "bert": processors.BertProcessing(("</s>", 8), ("[CLS]", 6)),
    "roberta": processors.RobertaProcessing(("</s>", 8), ("[CLS]", 6)),
}


def with_processor(path, processor):
    engine = tokenizers.Tokenizer.from_file(word_tokenizer(path))
    engine.no_padding()
    engine.no_truncation()
    engine.post_processor = processor
    engine.save(str(path))
    return engine


@pytest.mark.parametrize("kind", PROCESSORS)
def test_add_bos_gives_what_the_tokenizer_itself_gives(tmp_path, kind):
    engine = with_processor(tmp_path / "tokenizer.json", PROCESSORS[kind])
    out = make_store(tmp_path, ["the cat"], tokenizer=str(tmp_path), add_bos=True)
    assert documents(out) == [engine.encode("the cat").ids]


def test_without_a_template_bos_comes_from_the_settings_or_is_refused(tmp_path, logged):
    with_processor(tmp_path / "tokenizer.json", processors.ByteLevel())
    for name in ("bytes", str(tmp_path)):
        with pytest.raises(Refused, match="has no BOS token"):
            make_store(tmp_path, tokenizer=name, add_bos=True)
    write(tmp_path / "tokenizer_config.json", '{"bos_token": "<stop>"}')
    out = make_store(tmp_path, ["cat"], tokenizer=str(tmp_path), add_bos=True)
    assert documents(out) == [[7, 2, 8]]
    make_store(tmp_path / "plain", ["cat"], tokenizer=str(tmp_path))
    assert not logged


@pytest.mark.parametrize(("text", "warnings"), [("cat </s>", 1), ("cat </s>\n", 1), ("</s> on", 0)])
def test_a_doubled_end_of_text_stays_and_is_named(tmp_path, logged, text, warnings):
    name = word_tokenizer(tmp_path / "words.json")
    out = make_store(tmp_path, ["the", text, text], tokenizer=name, add_bos=True)
    assert documents(out)[1].count(8) == 2
    assert ["end with it twice" in line for line in logged] == [True] * warnings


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
        write(tmp_path / "a.json", "{}"): "not a Hugging Face tokenizer",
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
