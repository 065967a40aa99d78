"""A setting is declared once, in the schema."""

import inspect

import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.config.schema import IN_STREAM, KEYS, DataConfig
from jaxresume.config.settings import run_keywords, settings
from jaxresume.data.files import DEFAULT_SEQUENCE_LENGTH
from jaxresume.run.resume import drift
from tests.config import tables

LEAST = {"run_dir": "r", "task": {"name": "mlp"}, "data": {"batch_size": 2}, "train": {"epochs": 1}}


@pytest.mark.parametrize("key", tables.FIELDS)
def test_a_key_has_a_description_and_one_rule_at_a_resume(key):
    assert tables.description_of(tables.FIELDS[key])
    assert len(tables.rules_of(tables.FIELDS[key])) == 1


@pytest.mark.parametrize("page", tables.TABLES, ids=lambda page: page.name)
def test_the_docs_have_the_tables_of_the_schema(page):
    assert page.read_text() == tables.up_to_date(page), "Run python -m tests.config.tables"


def test_the_settings_that_released_runs_stored_are_still_stored():
    mixture = "data.train={a: {path: a.npz, weight: 2}}"
    more = [mixture, "train={steps: 5}", "task.deep={a: 1}", "optimizer.b1=0.5"]
    found = settings(load(LEAST, more), {"task": {"dropout": 0.0}, "optimizer": {"b1": 0.9}})
    released = {
        "task": "name dropout deep.a",
        "data": "sequence_length packing",
        "train": "epochs steps microbatch_size precision fixed_reduction ema_decay",
        "optimizer": "name learning_rate schedule warmup_steps decay_steps final_learning_rate "
        "clip_norm decay_only_matrices b1",
    }
    keys = {f"{section}.{key}" for section, keys in released.items() for key in keys.split()}
    newer = {"train.lora", "train.freeze"}
    assert set(found.values) == keys | newer | {
        "optimizer.cooldown_from",
        "optimizer.cooldown_steps",
        "optimizer.layer_by_layer",
        "optimizer.muon_hidden_only",
        "train.reduction_version",
    }
    assert set(found.fixed) == {"data.sequence_length", "data.packing"} | newer
    assert found.values["optimizer.b1"] == 0.5


def test_run_treats_the_keys_of_the_stream_by_their_rules():
    for key, field in tables.FIELDS.items():
        if IN_STREAM in field.metadata:
            assert drift.may_change(key) == (tables.rules_of(field)[0].rule == "consent"), key


def test_run_and_stream_have_the_defaults_of_the_schema():
    run = {key: x.default for key, x in inspect.signature(jr.Run).parameters.items()}
    given = run_keywords(load(LEAST))
    assert given == {key: run[key] for key in given}
    assert {"keep_last", "max_skipped_steps", "eval_every_steps"} <= set(given)
    stream = {key: x.default for key, x in inspect.signature(jr.Stream).parameters.items()}
    for key in set(stream) & set(DataConfig.model_fields) - {"batch_size", "sequence_length"}:
        assert stream[key] == KEYS[f"data.{key}"].default, key
    assert stream["seed"] == KEYS["seed"].default
    assert KEYS["data.sequence_length"].default == DEFAULT_SEQUENCE_LENGTH
