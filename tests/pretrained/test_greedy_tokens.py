"""Greedy tokens beside those of `transformers`. This downloads distilgpt2 and SmolLM2."""

import pytest

import jaxresume as jr
from jaxresume.tools.trying.sample import Options, sample
from tests.pretrained.models import QWEN2, text_config
from tests.tokens.stores import WORDS, make_store, word_tokenizer

pytestmark = pytest.mark.full

LLAMA3 = {"rope_parameters": {**QWEN2["rope_scaling"], "rope_theta": 500.0}}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_of(folder, task, model, tokenizer, **options):
    """One step that changes no weight."""
    config = text_config(folder, {"name": task}, init_from=model, **options)
    texts = ["the cat sat on the mat"] * 20
    config["data"] |= {
        "train": make_store(folder, texts, tokenizer=tokenizer),
        "sequence_length": 4,
    }
    jr.train(config)
    return folder / "run"


def greedy(model, prompt, count):
    torch = pytest.importorskip("torch")
    written = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)
    return written[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("gpt2", {"n_positions": 64}), ("llama", LLAMA3), ("qwen3", {"head_dim": 16})],
)
def test_a_random_model_with_a_bos_token_and_several_stop_tokens(make, load, tmp_path, kind, keys):
    ids = {"bos_token_id": 6, "eos_token_id": [8, 7]}
    folder = make(kind, vocab_size=40, **ids, **keys)
    words = word_tokenizer(tmp_path / "model/tokenizer.json", [*WORDS, *map(str, range(31))])
    run = run_of(tmp_path, "gpt" if kind == "gpt2" else "llama", folder, words)
    for prompt, tokens in {"the cat": [6, 1, 2], "0 1 2 mat": [6, 9, 10, 11, 5], "": [6]}.items():
        ours = sample(run, prompt, options=Options(temperature=0, max_tokens=40))
        assert (ours.prompt_tokens, ours.tokens) == (tokens, greedy(load(folder), tokens, 40))


@pytest.mark.parametrize(("task", "name"), [("gpt", "distilbert/distilgpt2"), ("llama", SMOL)])
def test_a_real_model(transformers, load, tmp_path, task, name):
    run = run_of(tmp_path, task, name, name, train={"lora": {"rank": 1}})
    theirs, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    prompt = "The capital of France is"
    ours = sample(run, prompt, options=Options(temperature=0, max_tokens=30))
    assert ours.prompt_tokens == tokenizer(prompt).input_ids
    assert ours.tokens == greedy(theirs, ours.prompt_tokens, 30)
    assert ours.text == tokenizer.decode(ours.tokens, skip_special_tokens=True)
    question, chat = "What is the capital of France?", Options(chat=True, max_tokens=40)
    if name != SMOL:
        with pytest.raises(jr.Refused, match=r"distilgpt2@\w+ has no chat template"):
            sample(run, question, options=chat)
        return
    turn = [{"role": "user", "content": question}]
    asked = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    ours = sample(run, question, options=chat)
    assert (ours.prompt_tokens, ours.tokens) == (asked, greedy(theirs, asked, 40))
    assert ours.stopped
    assert "Paris" in ours.text
