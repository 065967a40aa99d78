"""Perplexity and bits per byte, held against the UTF-8 length of the text itself."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers
from tokenizers import pre_tokenizers as pre

import jaxresume as jr
from jaxresume import eval_sets, job
from jaxresume.data.files import open_source
from jaxresume.data.pytrees import MASK
from jaxresume.data.tokens import byte_lengths
from jaxresume.run.datasets.choice import as_dataset
from jaxresume.tasks.language_metrics import LanguageMetrics, perplexity
from jaxresume.tasks.next_token import target_weights
from jaxresume.tools.audit.audit import audit
from jaxresume.tools.compare import compare
from jaxresume.training import evaluation
from jaxresume.training.passes import Sum
from jaxresume.training.program import Program
from tests.support.runs import history
from tests.tokens.chats import SPECIAL, chat_tokenizer, make_chat_store, turns
from tests.tokens.stores import documents, make_store, word_tokenizer, write

TEXTS = ["the cat sat", "café — 猫  🐈\n\tthe end", "é<é>the 12", "on the mat ", "the"]


def utf8(texts):
    return sum(len(text.encode()) for text in texts)


def save(tokenizer, folder):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken("<é>", normalized=False)])
    chat_tokenizer(folder)  # for its settings and its template
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def bpe(alphabet, merges, **options):
    tokens = dict.fromkeys([*alphabet, *map("".join, merges)])
    return Tokenizer(models.BPE({x: at for at, x in enumerate(tokens)}, merges, **options))


def byte_level(*before, space=False, normalizer=None):
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ã", "©"), ("Ġ", "c")]
    tokenizer = bpe(sorted(pre.ByteLevel.alphabet()), merges)
    tokenizer.pre_tokenizer = pre.Sequence([*before, pre.ByteLevel(add_prefix_space=space)])
    tokenizer.normalizer = normalizer
    return tokenizer


def fallback(scheme=None, byte_fallback=True):
    alphabet = ["<unk>", *(f"<0x{x:02X}>" for x in range(256)), *"▁theé猫"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "▁")]
    tokenizer = bpe(alphabet, merges, byte_fallback=byte_fallback, unk_token="<unk>")
    if scheme:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


KNOWN = {
    "gpt2": byte_level,
    "qwen": lambda: byte_level(pre.Split(Regex(r"\d"), "isolated"), normalizer=normalizers.NFC()),
    "prefix space": lambda: byte_level(space=True),
    "llama 2": fallback,
    **{scheme: lambda x=scheme: fallback(x) for scheme in ("first", "always", "never")},
}
UNKNOWN = {
    "lower case": lambda: byte_level(normalizer=normalizers.Lowercase()),
    "drops spaces": lambda: byte_level(pre.Whitespace()),
    "drops digits": lambda: byte_level(pre.Split(Regex(r"\d"), "removed")),
    "a space for each piece": lambda: byte_level(pre.Digits(), space=True),
    "no fallback": lambda: fallback(byte_fallback=False),
}


def one_nat_in_all(params, model_state, batch, number):
    weights = target_weights(batch)
    counted = batch[MASK][:, None] & (True if weights is None else weights)
    count = jnp.broadcast_to(counted, batch["tokens"][:, 1:].shape).sum()
    return {"loss": Sum(jnp.float32(number == 0), count)}


def bytes_counted(source, step=one_nat_in_all):
    """In batches of four rows on four devices, so that the last one is padded."""
    rows = NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    loader = as_dataset(jr.Stream(source, batch_size=4, epochs=1, shuffle=False)).one_pass(rows)
    state = {"params": {}, "model_state": {}, "optimizer": ()}
    found = LanguageMetrics(source).evaluate(step, state, (x.batch for x in loader))
    loader.close()
    return round(1 / found["bits_per_byte"] / math.log(2)) if "bits_per_byte" in found else None


@pytest.mark.parametrize("kind", KNOWN)
def test_the_tokens_of_packed_documents_have_the_bytes_of_their_text(kind, tmp_path):
    # With a BOS before it, a document's first token is predicted too.
    store = make_store(tmp_path, TEXTS, tokenizer=save(KNOWN[kind](), tmp_path), add_bos=True)
    assert bytes_counted(open_source(store, 40, "documents")) == utf8(TEXTS)


@pytest.mark.parametrize("kind", ["gpt2", "llama 2", "first"])
def test_windows_count_all_but_the_first_token(kind, tmp_path):
    store = make_store(tmp_path, ["the", *TEXTS], tokenizer=save(KNOWN[kind](), tmp_path))
    assert len(documents(store)[0]) == 2
    assert bytes_counted(open_source(store, 1)) == utf8(TEXTS)


def test_the_end_of_a_text_has_no_bytes_but_every_byte_of_a_file_counts(tmp_path):
    store = make_store(tmp_path, TEXTS)
    assert bytes_counted(open_source(store, 1)) == utf8(TEXTS) - 1
    # Here no document's first byte is predicted.
    assert bytes_counted(open_source(store, 1, "masked_windows")) == utf8(TEXTS) - len(TEXTS)
    raw = write(tmp_path / "raw.txt", b"ab\xffcdefghij")
    assert bytes_counted(open_source(raw, 2, format="bytes")) == 10


@pytest.mark.parametrize("kind", ["gpt2", "first"])
def test_a_chat_counts_only_its_answers(kind, tmp_path):
    chats = [turns("what 猫?", "the café", "and?", "🐈 sat"), turns("the", "no")]
    store = make_chat_store(tmp_path, chats, tokenizer=save(KNOWN[kind](), tmp_path))
    assert bytes_counted(open_source(store, 200)) == utf8(["the café", "🐈 sat", "no"])


@pytest.mark.parametrize("kind", UNKNOWN)
def test_a_tokenizer_that_changes_the_text_gives_no_bytes(kind, tmp_path):
    store = make_store(tmp_path, TEXTS, tokenizer=save(UNKNOWN[kind](), tmp_path))
    assert byte_lengths.of_source(open_source(store, 4)) is None


def test_words_arrays_and_a_loss_of_other_targets_give_no_bytes(tmp_path):
    words = make_store(tmp_path / "words", tokenizer=word_tokenizer(tmp_path / "words.json"))
    assert bytes_counted(open_source(words, 2)) is None
    assert bytes_counted(open_source({"tokens": np.ones((3, 4), "uint8")})) is None
    text = open_source(write(tmp_path / "a.txt", TEXTS[1]), 4)
    assert bytes_counted(text, lambda *_: {"loss": Sum(jnp.float32(1), jnp.float32(3))}) is None


def test_a_perplexity_may_be_out_of_range():
    assert (perplexity(0.0), perplexity(710.0), perplexity(math.inf)) == (1, math.inf, math.inf)
    assert math.isnan(perplexity(math.nan))


def small(tmp_path, task, train, **sets):
    return {
        "run_dir": str(tmp_path / "run"),
        "task": {"name": task, "layers": 1, "heads": 2, "width": 8},
        "data": {"train": train, "eval": train, "batch_size": 4, "sequence_length": 40},
        "train": {"steps": 1},
        "eval": {"sets": sets},
    }


@pytest.mark.parametrize("task", ["gpt", pytest.param("llama", marks=pytest.mark.full)])
def test_a_language_task_reports_both_and_keeps_its_loss(task, tmp_path):
    tokenizer = {"tokenizer": save(byte_level(), tmp_path), "add_bos": True}
    texts = {"": TEXTS * 3, "short/": TEXTS[:2]}
    stores = {key: make_store(tmp_path / f"x{key}", x, **tokenizer) for key, x in texts.items()}
    config = small(tmp_path, task, stores[""], short=stores["short/"])
    config["data"]["packing"] = "documents"
    config["checkpoint"] = {"keep_best": 1, "best_metric": "short/bits_per_byte"}
    state = jr.train(config).state
    found = history(tmp_path / "run")[0]["eval"]
    for key, store in stores.items():
        nats = found[f"{key}loss"] * sum(len(tokens) - 1 for tokens in documents(store))
        assert found[f"{key}bits_per_byte"] == pytest.approx(nats / math.log(2) / utf8(texts[key]))
        assert found[f"{key}perplexity"] == pytest.approx(math.exp(found[f"{key}loss"]))
    again = job.prepare(config, ())
    plain = dataclasses.replace(again.task, perplexity=False)
    program = Program(plain, again.config, jax.devices())
    without = eval_sets.evaluate(eval_sets.open_sets(plain, again.config), program, state)
    assert without == {x: found[x] for x in ("loss", "accuracy", "short/loss", "short/accuracy")}


def test_a_set_gets_the_checks_of_tokens_and_does_not_choose_the_tokenizer(tmp_path):
    text = write(tmp_path / "a.txt", " ".join(TEXTS * 3))
    store = make_store(tmp_path, TEXTS * 3, tokenizer=save(byte_level(), tmp_path))
    with pytest.raises(jr.Refused, match="Prepare all of them with one tokenizer"):
        jr.train(small(tmp_path, "gpt", text, other=store))
    chats = make_chat_store(tmp_path, [turns("a", "b")], tokenizer=str(tmp_path))
    whole = ["data.sequence_length=80", "task.loss=whole"]
    with pytest.raises(jr.Refused, match=r"A chat needs task\.loss=pieces"):
        job.prepare(small(tmp_path, "gpt", store, chats=chats), whole)
    np.savez(ids := tmp_path / "ids.npz", tokens=np.ones((4, 41), "int32"))
    with pytest.raises(jr.Refused, match=r"task\.vocab_size is 256"):
        jr.train(small(tmp_path, "gpt", str(ids), other=store))
    best = "checkpoint={keep_best: 1, best_metric: ids/bits_per_byte}"
    with pytest.raises(jr.Refused, match="The bytes of that data are not known"):
        jr.train(small(tmp_path, "gpt", text, ids=str(ids)), [best])


@pytest.mark.full
@pytest.mark.process
def test_a_run_from_before_these_metrics_goes_on_and_passes_its_audit(tmp_path, monkeypatch):
    config = small(tmp_path, "gpt", write(tmp_path / "a.txt", " ".join(TEXTS * 9)))
    config["eval"] = {"every_steps": 1, "patience": 9}
    config["checkpoint"] = {"keep_best": 1, "keep_last": None}
    with monkeypatch.context() as patch:
        patch.setattr(LanguageMetrics, "evaluate", staticmethod(evaluation.evaluate))
        jr.train(config, ["train.steps=2"])
    jr.train(config, ["train.steps=4", "train.strict=true"])
    jr.train(config, ["train.steps=4", f"run_dir={tmp_path}/new"])
    assert [len(row["eval"]) for row in history(tmp_path / "run")] == [2, 2, 4, 4]
    assert compare(tmp_path / "run", tmp_path / "new").identical
    verdict = audit(tmp_path / "run", 0, 4)
    assert (verdict.passed, verdict.evaluations) == (True, 4)
