"""A chat store has the tokens of `apply_chat_template`, and its mask where it can give one."""

import json
from pathlib import Path

import pytest

from jaxresume.data.tokens import store
from tests.tokens.chats import (
    DATED,
    SPECIAL,
    TEMPLATES,
    chat_tokenizer,
    make_chat_store,
    tokens_and_masks,
    turns,
)
from tests.tokens.stores import write

pytestmark = pytest.mark.full

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    turns("What is 12 + 30?", "42"),
    turns(" Steps?\n", "\nTwo:\n\n1. Boil  2 eggs.\n\n2. Wait. ", "café 猫?", "Oui 🐈"),
    [{"role": "system", "content": "Say yes."}, *turns("yes<|im_end|>\n<turn>assistant", "yes")],
    [*turns("Why?"), {"role": "assistant", "content": "So.", "reasoning": "Hm", "name": None}],
]


@pytest.fixture
def load():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained


def their_tokens(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def their_tokens_and_masks(tokenizer, **options):
    options |= {"return_dict": True, "return_assistant_tokens_mask": True}
    found = (tokenizer.apply_chat_template(messages, **options) for messages in CONVERSATIONS)
    return [(each["input_ids"], each["assistant_masks"]) for each in found]


@pytest.mark.parametrize("template", [*TEMPLATES, "dated"])
def test_the_tokens_of_each_kind_of_template(tmp_path, load, template):
    tools = [{"name": "f<é>", "about": None}]
    records = [{"messages": messages, "tools": tools} for messages in CONVERSATIONS]
    ours = tokens_and_masks(make_chat_store(tmp_path, records, TEMPLATES.get(template, DATED)))
    theirs = load(tmp_path / "tokenizer")
    assert [tokens for tokens, _ in ours] == [
        their_tokens(theirs, messages, tools=tools) for messages in CONVERSATIONS
    ]
    if template == "tagged":
        assert ours == their_tokens_and_masks(theirs)


def test_smollm2_has_the_tokens_and_the_mask_of_its_template_with_tags(tmp_path, load):
    theirs = load(SMOL)
    tagged = theirs.chat_template.replace(
        " + message['content'] + '<|im_end|>' + '\n'}}",
        "}}{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>"
        "{% endgeneration %}{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}",
    )
    out = make_chat_store(tmp_path, CONVERSATIONS, tokenizer=SMOL)
    ours = tokens_and_masks(out)
    assert [tokens for tokens, _ in ours] == [their_tokens(theirs, x) for x in CONVERSATIONS]
    assert ours == their_tokens_and_masks(theirs, chat_template=tagged)

    tokenizer = store.find(out, verify_up_to=0).tokenizer
    assert tokenizer.stop_tokens == (theirs.eos_token_id,)
    for name, content in tokenizer.files().items():
        write(tmp_path / "exported" / name, content)
    question = "Sort:\n\n2\n\n1"
    for loaded in (theirs, load(tmp_path / "exported")):
        prompt = their_tokens(loaded, turns(question), add_generation_prompt=True)
        assert tokenizer.encode_prompt(question) == prompt


def test_smollm2s_base_model_can_borrow_the_template(tmp_path, load):
    base = SMOL.removesuffix("-Instruct")
    out = make_chat_store(tmp_path, CONVERSATIONS, tokenizer=base, chat_template=SMOL)
    theirs, template = load(base), load(SMOL).chat_template
    assert [tokens for tokens, _ in tokens_and_masks(out)] == [
        their_tokens(theirs, messages, chat_template=template) for messages in CONVERSATIONS
    ]
    tokenizer = store.find(out, verify_up_to=0).tokenizer
    assert tokenizer.decode(tokenizer.stop_tokens) == "<|endoftext|><|im_end|>"


@pytest.mark.parametrize(
    ("model_type", "legacy"), [("llama", False), ("llama", True), ("mistral", False)]
)
def test_a_sentencepiece_tokenizer_splits_as_it_does_there(tmp_path, load, model_type, legacy):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "unk_token": "[UNK]"}
    folder = chat_tokenizer(tmp_path / "tokenizer", **settings)
    write(Path(folder, "config.json"), json.dumps({"model_type": model_type}))
    path = Path(folder, "tokenizer.json")
    described = json.loads(path.read_text().replace('" ":', '"\\u2581":'))
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    write(path, json.dumps({**described, "normalizer": {"type": "Sequence", "normalizers": steps}}))
    messages = turns("Hi there", "Hello", " And?", "No")
    ((tokens, _),) = tokens_and_masks(make_chat_store(tmp_path, [messages], tokenizer=folder))
    assert tokens == their_tokens(load(folder), messages)


@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("qwen2", "PreTrainedTokenizerFast"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen3", "PreTrainedTokenizerFast"),
        ("qwen3", "Qwen2Tokenizer"),
        ("qwen3", None),
        ("llama", "Qwen2TokenizerFast"),
        ("mistral", "Qwen2Tokenizer"),
    ],
)
def test_qwen2s_rules_apply_where_they_do_there(tmp_path, load, model_type, named):
    folder = chat_tokenizer(tmp_path / "tokenizer", tokenizer_class=named)
    write(Path(folder, "config.json"), json.dumps({"model_type": model_type}))
    # The file's own rules join digits, and do not join a letter with its accent.
    messages = turns("Isn't 12 + 30 big?\n\n", "Cafe\u0301,  1230.")
    own = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
    own.train_from_iterator([x["content"] for x in messages] * 2, special_tokens=SPECIAL)
    own.save(str(Path(folder, "tokenizer.json")))
    out = make_chat_store(tmp_path, [messages], tokenizer=folder)
    ((tokens, _),) = tokens_and_masks(out)
    assert tokens == their_tokens(load(folder), messages)

    for name, content in store.find(out, verify_up_to=0).tokenizer.files().items():
        write(Path(folder, name), content)
    assert tokens == their_tokens(load(folder), messages)


def test_a_call_whose_content_is_null(tmp_path, load):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    messages = [*turns("q"), call]
    ((tokens, _),) = tokens_and_masks(make_chat_store(tmp_path, [messages]))
    assert tokens == their_tokens(load(tmp_path / "tokenizer"), messages)
    with pytest.raises(Exception, match="no attribute 'content'"):
        their_tokens(load(SMOL), messages)
