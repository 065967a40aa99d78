"""Small chat templates, each with the traits of a real model's, and a tokenizer for them."""

import json
from pathlib import Path

import numpy as np

from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens import store
from tests.tokens.stores import write

SPECIAL = ["<s>", "</s>", "<turn>", "<end>"]
_ASK = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
_CALLS = "{% for call in m.tool_calls %}call {{ call.function | tojson }}{% endfor %}"

TEMPLATES = {
    # A default system prompt, trimmed content, tools, and a turn that ends with its own token.
    "plain": (
        "{{ bos_token }}"
        "{% if messages[0].role != 'system' %}<turn>system\nBe kind.<end>\n{% endif %}"
        "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
        "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}"
        + _CALLS + "<end>\n{% endfor %}" + _ASK
    ),
    "tagged": (
        "{% for m in messages %}<turn>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>\n{% endgeneration %}"
        "{% else %}{{ m.content }}<end>\n{% endif %}{% endfor %}" + _ASK
    ),
    # Only the last answer keeps its reasoning, and the prompt opens the reasoning.
    "reasoning": (
        "{% for m in messages %}<turn>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}(think {{ m.reasoning_content }}){% endif %}"
        "{{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n(think {% endif %}"
    ),
    # No header and no generation prompt. The system prompt moves to the last question.
    "brackets": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{% continue %}{% endif %}"
        "{% if m.role == 'user' %}[Q] {% if loop.revindex <= 2 and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }} [/Q]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}{{ raise_exception('Only user and assistant, not ' + m.role) }}{% endif %}"
        "{% endfor %}"
    ),
    "no prompt": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}",
    # A turn is closed by the next one, or after the loop.
    "late end": (
        "{% for m in messages %}{% if not loop.first %}</s>{% endif %}"
        "<turn>{{ m.role }}\n{{ m.content }}{% endfor %}</s>" + _ASK
    ),
    "by index": (
        "{% for i in range(messages | length) %}"
        "<turn>{{ messages[i].role }}\n{{ messages[i].content }}<end>\n{% endfor %}" + _ASK
    ),
}  # fmt: skip
DATED = "{{ strftime_now('%d %b %Y') }}\n" + TEMPLATES["plain"]


def turns(*texts):
    """Questions and answers by turns."""
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def lines(conversations):
    records = ({"messages": each} if isinstance(each, list) else each for each in conversations)
    return "".join(json.dumps(record) + "\n" for record in records)


def chat_tokenizer(folder, template=TEMPLATES["plain"], **settings):
    """A token for each ASCII character, one for a blank line, and the special ones."""
    pieces = [*SPECIAL, "[UNK]", "\n", *map(chr, range(32, 127)), "\n\n"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    described = {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": token, "special": True, **flags}
            for at, token in enumerate(SPECIAL)
        ],
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {piece: at for at, piece in enumerate(pieces)},
            "merges": [["\n", "\n"]],
            "unk_token": "[UNK]",
        },
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "special": True, **flags},
        "eos_token": "</s>",
        "chat_template": template,
        **settings,
    }
    write(Path(folder, "tokenizer.json"), json.dumps(described))
    write(Path(folder, "tokenizer_config.json"), json.dumps(settings))
    return str(folder)


def make_chat_store(folder, conversations, template=TEMPLATES["plain"], **options):
    if "tokenizer" not in options:
        options["tokenizer"] = chat_tokenizer(folder / "tokenizer", template)
    name = write(folder / "chats.jsonl", lines(conversations))
    prepare([name], str(folder / "chats"), chat=True, **options)
    return str(folder / "chats")


def tokens_and_masks(name):
    found = store.find(str(name), verify_up_to=2**30)
    split = (np.split(array[:], found.ends[:-1]) for array in (found.tokens, found.mask))
    return [(tokens.tolist(), mask.tolist()) for tokens, mask in zip(*split, strict=True)]


def shown(name):
    """Each conversation's text, with « and » around what counts in the loss."""
    decode = store.find(str(name), verify_up_to=0).tokenizer.decode
    return [
        "".join(
            f"«{decode([token])}»" if counts else decode([token])
            for token, counts in zip(tokens, mask, strict=True)
        ).replace("»«", "")
        for tokens, mask in tokens_and_masks(name)
    ]
