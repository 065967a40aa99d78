"""What a new run and an export find out about the data and the model that a run came from."""

import contextlib
import json
import shutil

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.files import open_source
from jaxresume.job import prepare
from jaxresume.tasks import same_tokenizer
from jaxresume.tasks.trained import Trained
from jaxresume.tools.export import export
from tests.pretrained.models import TEXT, qwen2_tensors, write_model
from tests.tokens.chats import TEMPLATES, chat_tokenizer, make_chat_store, turns
from tests.tokens.stores import make_store, word_tokenizer, write

TEXTS = ["the cat sat on the mat " * 20]
CONFIG = {
    "run_dir": "runs/a",
    "init_from": "base",
    "task": {"name": "llama"},
    "data": {"train": "store", "batch_size": 4, "sequence_length": 8},
    "train": {"steps": 1, "lora": {"rank": 2, "targets": ["q_proj"]}},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A chat model after LoRA on plain text. All paths of the run are relative to this folder."""
    folder = tmp_path_factory.mktemp("home")
    base = folder / "base"
    write_model(base, qwen2_tensors())
    chat_tokenizer(base, None, bos_token=None, pad_token="<s>")
    write(base / "chat_template.jinja", TEMPLATES["plain"])
    write(base / "generation_config.json", json.dumps({"eos_token_id": [1, 2], "top_p": 0.5}))
    make_store(folder, TEXTS, tokenizer=str(base))
    with contextlib.chdir(folder):
        jr.train(CONFIG)
    return folder


def document(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_an_export_from_elsewhere_keeps_the_base_models_settings(home, tmp_path, caplog):
    for form in ("transformers", "peft"):
        export(home / "runs/a", tmp_path / form, **{form: True})
        settings = document(tmp_path / form, "tokenizer_config")
        assert settings["chat_template"] == TEMPLATES["plain"]
        assert (settings["bos_token"], settings["pad_token"]) == (None, "<s>")
    expected = {"bos_token_id": None, "eos_token_id": [1, 2], "pad_token_id": 0, "top_p": 0.5}
    assert document(tmp_path / "transformers", "generation_config") == expected
    adapters = document(tmp_path / "peft", "adapter_config")
    assert adapters["base_model_name_or_path"] == str(home / "base")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_what_is_gone_is_warned_of(home, tmp_path, caplog):
    run = shutil.copytree(home / "runs/a", tmp_path / "runs/a")
    export(run, tmp_path / "whole", transformers=True)
    assert "no tokenizer. Put that data back" in caplog.text
    assert "none of the base model's generation settings" in caplog.text
    export(run, tmp_path / "adapters", peft=True)
    assert "Set base_model_name_or_path" in caplog.text
    same_tokenizer.check(str(run), "llama", open_source(TEXT, 8))
    assert "Cannot tell whether" in caplog.text


def test_adapters_warn_of_an_end_of_turn_that_the_base_lacks(home, tmp_path, caplog, monkeypatch):
    chats = open_source(make_chat_store(tmp_path, [turns("q", "a")]), 64)
    monkeypatch.setattr(Trained, "tokenizer", lambda _: chats.tokenizer)
    export(home / "runs/a", tmp_path / "out", peft=True)
    assert "eos_token_id=[1, 3]" in caplog.text


def test_data_of_another_tokenizer_than_the_runs_is_noticed(home, tmp_path, caplog):
    run = str(home / "runs/a")
    chats = make_chat_store(tmp_path, [turns("q", "a")], end_of_text="<end>")
    same_tokenizer.check(run, "llama", open_source(chats, 64))
    assert "tokenizer" not in caplog.text
    other = make_store(tmp_path, TEXTS, tokenizer=word_tokenizer(tmp_path / "words.json"))
    for data in (other, TEXT):
        changes = [f"run_dir={tmp_path / 'run'}", f"init_from={run}", f"data.train={data}"]
        with pytest.raises(jr.Refused, match="whose ids mean other text"):
            prepare(CONFIG, changes).init_from({})
    same_tokenizer.check(run, "gpt", open_source(other, 8))
    assert "whose ids mean other text" in caplog.text


def test_a_mixture_is_checked_for_the_models_tokenizer_also_if_shards_come_first(home, tmp_path):
    np.save(tmp_path / "shard.npy", np.arange(100, dtype=np.uint16))
    sources = {"a": {"path": str(tmp_path / "shard.npy")}, "b": {"path": str(TEXT)}}
    changes = {"run_dir": tmp_path / "run", "init_from": home / "base"}
    with pytest.raises(jr.Refused, match="tokenized with bytes, which is not the tokenizer of"):
        jr.train(CONFIG | changes | {"data": CONFIG["data"] | {"train": sources}})


def test_for_one_file_of_weights_the_message_names_its_folder(home, tmp_path):
    changes = [f"run_dir={tmp_path}", f"init_from={home / 'base/model.safetensors'}"]
    with pytest.raises(jr.Refused, match=f"Name the model's folder.*{home / 'base'}"):
        prepare(CONFIG, changes)
