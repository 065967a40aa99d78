import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.data.files import open_source
from jaxresume.tasks import gpt, llama_model, sampling
from jaxresume.tasks.sampling import Sampler, generate
from tests.tokens.chats import make_chat_store, turns
from tests.tokens.stores import make_store, word_tokenizer

VOCABULARY = 37


def randomized(build):
    graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: jnp.float32(rng.normal(0, 0.7, x.shape)), state))


def llama(context):
    shape = llama_model.Shape(VOCABULARY, context, 2, 4, 2, 4, 16, 24, qk_norm=True)
    return randomized(lambda rngs: llama_model.Llama(shape, rngs))


def gpt2(context):
    return randomized(lambda rngs: gpt.GPT(gpt.Shape(VOCABULARY, context, 1, 2, 16, 0.0), rngs))


def by_rank(logits, number):
    """A random model's likeliest token is often the same after any text."""
    return logits.argsort()[number]


def next_after(model, text, number):
    padded = np.pad(text, (0, model.context - len(text)))[None]
    return np.argsort(np.asarray(nnx.jit(type(model).__call__)(model, padded))[0, len(text) - 1])[
        number
    ]


@pytest.mark.parametrize("make", [llama, gpt2])
def test_each_token_is_the_one_that_the_whole_model_gives(make, monkeypatch):
    monkeypatch.setattr(sampling, "_FIRST_CAPACITY", 16)  # so that the cache has to grow
    model, prompt = make(140), np.random.default_rng(1).integers(0, VOCABULARY, 120).tolist()
    written = list(generate(model, prompt, 20, by_rank))
    logits = nnx.jit(type(model).__call__)(model, np.array([prompt + written]))
    assert written == np.argsort(np.asarray(logits)[0, 119:-1]).diagonal().tolist()


@pytest.mark.full
def test_a_full_cache_begins_again_with_the_later_half():
    model, prompt = llama(6), list(range(9))
    text = prompt + list(generate(model, prompt, 6, by_rank))
    seen = [text[3:9], text[7:10], text[7:11], text[7:12], text[7:13], text[11:14]]
    assert text[9:] == [next_after(model, window, n) for n, window in enumerate(seen)]


@pytest.mark.full
def test_past_its_context_a_gpt_reads_its_last_tokens():
    model, prompt = gpt2(6), list(range(4))
    text = prompt + list(generate(model, prompt, 6, by_rank))
    seen = [text[max(0, end - 6) : end] for end in range(4, 10)]
    assert text[4:] == [next_after(model, window, n) for n, window in enumerate(seen)]


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_new_token_is_computed_from_the_cache_alone(make, monkeypatch):
    model, lengths = make(90), []
    extend = type(model).extend

    def noted(self, tokens, *others):
        jax.debug.callback(lambda tokens: lengths.append(tokens.size), tokens)
        return extend(self, tokens, *others)

    monkeypatch.setattr(type(model), "features", lambda *_: pytest.fail("it read the whole text"))
    monkeypatch.setattr(type(model), "extend", noted)
    list(generate(model, [1], 30, by_rank))
    jax.effects_barrier()
    assert lengths == [1] * 30


class Scripted(nnx.Module):
    """After each token comes the one that follows it in the script."""

    context = 64

    def __init__(self, script, size):
        table = np.zeros((size + 1, size), "float32")
        table[script[1:], script[:-1]] = 0.1  # So small a lead shows only to a greedy choice.
        table[size] = 9  # A row of padding, which is no token.
        self.table = nnx.Param(jnp.asarray(table))

    def features(self, tokens):
        return jax.nn.one_hot(tokens, self.table.shape[1])

    def output_table(self):
        return self.table[...]


@pytest.mark.parametrize("end", ["<end>", "</s>"])
def test_a_chat_gets_the_likeliest_answer_alone_up_to_the_end_of_the_turn(tmp_path, end):
    tokenizer = open_source(make_chat_store(tmp_path, [turns("q", "a")]), 64).tokenizer
    sampler = Sampler(tokenizer)
    assert tokenizer.decode(sampler.encode("hi")).endswith("user\nhi<end>\n<turn>assistant\n")
    model = Scripted(tokenizer.encode(f"\nYes.{end}more"), tokenizer.vocab_size)
    assert sampler(model, "hi") == "Yes."


def test_a_prompt_begins_as_the_documents_did(tmp_path):
    store = make_store(tmp_path, tokenizer=word_tokenizer(tmp_path / "words.json"), add_bos=True)
    tokenizer = open_source(store, 2).tokenizer
    assert tokenizer.decode(Sampler(tokenizer).encode("the cat")) == "[CLS] the cat"


@pytest.mark.full
@pytest.mark.parametrize("task", ["llama", "gpt"])
def test_a_mixture_of_chats_and_plain_text_teaches_an_answer(tmp_path, task):
    chats = make_chat_store(tmp_path, [turns("a?", "Yes."), turns("b?", "No!")] * 8)
    plain = make_store(tmp_path, ["0123456789"] * 40, tokenizer=str(tmp_path / "tokenizer"))
    sources = {"a_plain": {"path": plain}, "chats": {"path": chats, "weight": 3}}
    config = {
        "run_dir": str(tmp_path / "run"),
        "task": {"name": task, "layers": 1, "width": 64},
        "data": {"train": sources, "sequence_length": 63, "batch_size": 8},
        "train": {"steps": 300},
        # With Adam's usual b2, a gpt stays long on a plateau where it does not read the question.
        "optimizer": {"learning_rate": 3e-3, "b2": 0.9, "clip_norm": 1},
    }
    assert jr.train(config, ["eval.prompt=a?"]).sample == "Yes."
    assert jr.train(config, ["eval.prompt=b?"]).sample == "No!"


def test_a_gpt_that_would_train_on_a_chats_questions_is_refused(tmp_path):
    data = jr.TaskData("gpt", open_source(make_chat_store(tmp_path, [turns("q", "a")]), 64), None)
    with pytest.raises(jr.Refused, match=r"A chat needs task\.loss=pieces"):
        gpt.make_task(data, loss="whole")
