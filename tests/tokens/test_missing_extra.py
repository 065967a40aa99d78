"""What a config needs only after its last step is looked for before the first."""

import sys

import pytest

import jaxresume as jr
from jaxresume.data.tokens import tokenizer
from tests.tokens.stores import make_store, word_tokenizer


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("the cat", r"needs tokenizers, .* '\.\[text\]'"), ("caf\udce9", "not UTF-8 text")],
)
def test_a_prompt_that_cannot_be_answered_is_refused(tmp_path, monkeypatch, prompt, message):
    words = word_tokenizer(tmp_path / "tokenizer.json")
    config = {
        "run_dir": str(tmp_path / "run"),
        "task": {"name": "gpt", "layers": 1, "heads": 1, "width": 8},
        "data": {
            "train": make_store(tmp_path, ["the cat sat on the mat"] * 9, tokenizer=words),
            "sequence_length": 4,
            "batch_size": 4,
        },
        "train": {"steps": 1},
        "eval": {"prompt": prompt},
    }
    tokenizer._engine.cache_clear()
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(jr.Refused, match=message):
        jr.train(config)
    assert not (tmp_path / "run").exists()
