"""Small inputs, tokenizers and stores."""

import json
import sysconfig
from pathlib import Path

import numpy as np

from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens import store

TEXTS = ["the cat sat", "  café — 猫 🐈", "on the mat"]
STDLIB = Path(sysconfig.get_path("stdlib"))
WORDS = ["[UNK]", "the", "cat", "sat", "on", "mat", "[CLS]", "<stop>", "</s>"]


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def make_store(folder, texts=TEXTS, **options):
    prepare([write(folder / "in.jsonl", jsonl(texts))], str(folder / "store"), **options)
    return str(folder / "store")


def documents(name):
    found = store.find(str(name), verify_up_to=2**30)
    return [each.tolist() for each in np.split(found.tokens[:], found.ends[:-1])]


def texts_in(name):
    return [bytes(each[:-1]).decode() for each in documents(name)]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def word_tokenizer(path, words=WORDS):
    """Its own settings would add [CLS], cut at two tokens and pad to eight."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    first, text = {"id": "[CLS]", "type_id": 0}, {"id": "A", "type_id": 0}
    described = {
        "version": "1.0",
        "truncation": {
            "direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0
        },
        "padding": {
            "strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": None,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "[UNK]",
        },
        "added_tokens": [{"id": 6, "content": "[CLS]", "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": first}, {"Sequence": text}],
            "pair": [{"Sequence": text}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"[CLS]": {"id": "[CLS]", "ids": [6], "tokens": ["[CLS]"]}},
        },
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(words)},
            "unk_token": "[UNK]",
        },
    }  # fmt: skip
    return write(path, json.dumps(described))
