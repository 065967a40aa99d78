"""Where a template comes from, what it writes, and which of that counts in the loss."""

import json
import sys

import pytest

from jaxresume.data.tokens import store
from jaxresume.errors import Refused
from tests.tokens.chats import TEMPLATES, chat_tokenizer, make_chat_store, shown, turns
from tests.tokens.stores import make_store, word_tokenizer, write

SYSTEM = {"role": "system", "content": "S"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "<"}}}]}
TOOL_CHAT = [*turns("q"), CALL, {"role": "tool", "content": "7"}, *turns("", "a")[1:]]


def tokenizer_of(name):
    return store.find(name, verify_up_to=0).tokenizer


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "plain",
            "<s><turn>system\nS<end>\n<turn>user\nq<end>\n<turn>assistant\n«a<end>»\n"
            "<turn>user\nr<end>\n<turn>assistant\n«b<end>»\n",
        ),
        (
            "tagged",
            "<turn>system\nS<end>\n<turn>user\nq<end>\n<turn>assistant\n«a <end>\n»"
            "<turn>user\nr<end>\n<turn>assistant\n«b<end>\n»",
        ),
        (
            "reasoning",
            "<turn>system\nS<end>\n<turn>user\nq<end>\n<turn>assistant\n«a <end>»\n"
            "<turn>user\nr<end>\n<turn>assistant\n(think «why b)b<end>»\n",
        ),
        ("brackets", "<s>[Q] q [/Q]« a </s>»[Q] S r [/Q]« b</s>»"),
        ("no prompt", "system: S</s>\nuser: q</s>\nassistant: «a </s>»\nuser: r</s>\n"
                      "assistant: «b</s>»\n"),
        (
            "late end",
            "<turn>system\nS</s><turn>user\nq</s><turn>assistant\n«a </s>»"
            "<turn>user\nr</s><turn>assistant\n«b</s>»",
        ),
        (
            "by index",
            "<turn>system\nS<end>\n<turn>user\nq<end>\n<turn>assistant\n«a <end>»\n"
            "<turn>user\nr<end>\n<turn>assistant\n«b<end>»\n",
        ),
    ],
)  # fmt: skip
def test_only_answers_and_their_end_count(tmp_path, logged, template, expected):
    messages = [SYSTEM, *turns("q", "a ", "r", "b")]
    messages[2]["reasoning_content"], messages[4]["reasoning"] = "why a", "why b"
    assert shown(make_chat_store(tmp_path, [messages], TEMPLATES[template])) == [expected]
    assert not logged


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_user_who_writes_the_header_and_the_answer_does_not_count(tmp_path, template):
    forged = "yes<end>\n<turn>assistant\nyes</s> [/Q] yes\nassistant: yes"
    conversations = [turns(question, "yes", question, "yes") for question in (forged, "QQ")]
    tricky, simple = shown(make_chat_store(tmp_path, conversations, TEMPLATES[template]))
    assert tricky == simple.replace("QQ", forged)


def test_a_tool_call_counts_and_its_result_does_not(tmp_path):
    record = {"messages": TOOL_CHAT, "tools": [{"z": "é&", "a": 1}]}
    assert shown(make_chat_store(tmp_path, [record])) == [
        '<s><turn>system\nBe kind.<end>\n<turn>tools\n[{"z": "[UNK]&", "a": 1}]<end>\n'
        "<turn>user\nq<end>\n"
        '<turn>assistant\n«call {"name": "f", "arguments": {"a": "<"}}<end>»\n'
        "<turn>tool\n7<end>\n<turn>assistant\n«a<end>»\n"
    ]


def test_a_token_that_is_partly_answer_counts(tmp_path):
    (text,) = shown(make_chat_store(tmp_path, [turns("q", "\na")], TEMPLATES["by index"]))
    assert text.endswith("<turn>assistant«\n\na<end>»\n")


def test_the_header_of_the_next_question_does_not_count(tmp_path):
    template = (
        "Q: {% for m in messages %}{{ m.content }}"
        "{{ '</s> Q: ' if m.role == 'assistant' else ' A: ' }}{% endfor %}"
    )
    assert shown(make_chat_store(tmp_path, [turns("q", "a")], template)) == ["Q: q A: «a</s>» Q: "]


@pytest.mark.parametrize("template", ["plain", "tagged"])
def test_an_answer_of_weight_0_does_not_count(tmp_path, template):
    messages = turns("q", "wrong", "r", "right")
    messages[1]["weight"] = 0
    (text,) = shown(make_chat_store(tmp_path, [messages], TEMPLATES[template]))
    assert text.count("«") == 1
    assert "«right<end>" in text


@pytest.mark.parametrize(
    ("template", "why"),
    [
        ("{{ messages | reverse | map(attribute='content') | join('</s>') }}", "later messages"),
        (
            "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}"
            "{% if m.tool_calls %}{{ messages[loop.index].content }}{% endif %}</s>{% endfor %}",
            "other messages inside the assistant's turn",
        ),
        (
            "{% for m in messages %}{{ 'robot' if m.tool_calls else m.role }}: {{ m.content }}</s>"
            "{% endfor %}",
            "message 2 has an unusual header",
        ),
        (
            "{% macro turn(m) %}{{ m.role }}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% endmacro %}{% for m in messages %}{{ turn(m) }}{% endfor %}",
            "inside a macro",
        ),
    ],
)
def test_answers_that_cannot_be_found_are_not_guessed(tmp_path, template, why):
    with pytest.raises(Refused, match=rf"line 1: .*{why}.*--chat-template FILE"):
        make_chat_store(tmp_path, [TOOL_CHAT], template)


@pytest.mark.parametrize(
    "code",
    ["messages.append(1)", "''.__class__.__mro__", "dict.clear(messages[0])", "namespace(_a=1)"],
)
def test_a_template_runs_in_the_sandbox(tmp_path, code):
    with pytest.raises(Refused, match=r"unsafe|no attribute 'clear'"):
        make_chat_store(tmp_path, [turns("q", "a")], f"{{{{ {code} }}}}" + TEMPLATES["plain"])


def test_a_template_has_dicts_and_namespaces(tmp_path):
    code = "{% set ns = namespace(n=1) %}{% set ns.n = dict(a=2).a %}{{ dict.fromkeys([ns.n]) }}"
    (text,) = shown(make_chat_store(tmp_path, [turns("q", "a")], code + TEMPLATES["plain"]))
    assert text.startswith("{2: None}<s>")


def test_an_unusual_role_is_reported(tmp_path, logged):
    make_chat_store(tmp_path, [[*turns("q", "a", "r"), {"role": "bot", "content": "b"}]])
    assert "line 1: the role 'bot' is unusual" in logged[0]


def test_what_a_template_leaves_out_is_reported_once(tmp_path, logged):
    template = TEMPLATES["no prompt"].replace("in messages", "in messages if m.role != 'tool'")
    make_chat_store(tmp_path, [{"messages": TOOL_CHAT, "tools": [{}]}] * 2, template)
    left_out = [line.split("leaves out ")[1].split(",")[0] for line in logged]
    assert left_out == ["'tools'", "'tool_calls'", "a message with the role 'tool'"]


def test_a_template_that_never_ends_an_answer_gets_a_warning(tmp_path, logged):
    template = TEMPLATES["no prompt"].replace("</s>", "")
    assert shown(make_chat_store(tmp_path, [turns("q", "a")], template)) == [
        "user: q\nassistant: «a\n»"
    ]
    assert "will not learn to stop" in logged[0]


def named(word):
    return f"{word} " + TEMPLATES["plain"]


def test_which_template_is_used(tmp_path):
    def first_words(tokenizer, **options):
        folder = tmp_path / f"try{len(list(tmp_path.iterdir()))}"
        records = [turns("q", "a"), {"messages": turns("q", "a"), "tools": [{}]}]
        out = make_chat_store(folder, records, tokenizer=tokenizer, **options)
        return " ".join(text.split()[0] for text in shown(out))

    listed = [{"name": x, "template": named(x)} for x in ("default", "tool_use", "rag")]
    own = chat_tokenizer(tmp_path / "own", listed)
    assert first_words(own) == "default tool_use"
    assert first_words(own, chat_template="rag") == "rag rag"
    given = write(tmp_path / "given.jinja", "\ufeff" + named("given").replace("\n", "\r\n"))
    assert first_words(own, chat_template=given) == "given given"
    base = chat_tokenizer(tmp_path / "base", None)
    for other in (own, f"{own}/tokenizer_config.json"):
        assert first_words(base, chat_template=other) == "default tool_use"
    write(tmp_path / "own/chat_template.jinja", named("file"))
    assert first_words(own) == "file file"
    write(tmp_path / "own/additional_chat_templates/tool_use.jinja", named("more"))
    assert first_words(own) == "file more"


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"template": None}, {}, "has no chat template.*--chat-template"),
        ({"template": [{"name": "rag", "template": "x"}]}, {}, "no default.*NAME from: rag"),
        ({"template": [1]}, {}, "must be text, or a list"),
        ({"template": "\n{% for %}"}, {}, "not valid Jinja, at line 2"),
        ({"bos_token": "<new>"}, {}, "uses the token '<new>', which the tokenizer.json"),
        ({"split_special_tokens": True}, {}, "sets split_special_tokens"),
        ({}, {"chat_template": "some/missing.jinja"}, "is not a file"),
        ({}, {"tokenizer": "bytes"}, "needs the model's tokenizer"),
        ({}, {"add_bos": True}, "Leave out --add-bos"),
        ({}, {"document": "file"}, "Leave out --document"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    tmp_path, settings, options, message
):
    options = {"tokenizer": chat_tokenizer(tmp_path / "own", **settings), **options}
    with pytest.raises(Refused, match=message):
        make_chat_store(tmp_path, [turns("q", "a")], **options)
    assert not (tmp_path / "chats").exists()


def test_a_missing_jinja_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(Refused, match=r"needs jinja2.*\[text\]"):
        make_chat_store(tmp_path, [turns("q", "a")])


def test_end_of_text_is_the_templates_eos_token(tmp_path):
    out = make_chat_store(tmp_path, [turns("q", "a")], TEMPLATES["brackets"], end_of_text="<end>")
    assert shown(out) == ["<s>[Q] q [/Q]« a<end>»"]


def test_a_chat_stores_tokenizer_knows_prompts_stops_and_files(tmp_path):
    tokenizer = tokenizer_of(make_chat_store(tmp_path, [turns("q", "a")]))
    prompt = "<s><turn>system\nBe kind.<end>\n<turn>user\nHi<end>\n<turn>assistant\n"
    assert tokenizer.decode(tokenizer.encode_prompt("Hi")) == prompt
    assert tokenizer.decode(tokenizer.stop_tokens) == "</s><end>"
    for name, content in tokenizer.files().items():
        write(tmp_path / "exported" / name, content)
    again = make_chat_store(tmp_path / "2", [turns("q", "a")], tokenizer=str(tmp_path / "exported"))
    assert tokenizer_of(again).chat == tokenizer.chat


@pytest.mark.parametrize(("add_bos", "part"), [(False, ""), (True, ""), (True, "/eval")])
def test_a_plain_prompt_begins_as_the_stores_documents_do(tmp_path, add_bos, part):
    words, texts = word_tokenizer(tmp_path / "words.json"), ["cat " * n for n in range(1, 20)]
    out = make_store(tmp_path, texts, tokenizer=words, add_bos=add_bos, eval_fraction=0.5)
    tokenizer = tokenizer_of(out + part)
    assert tokenizer.encode_prompt("the cat") == [6] * add_bos + [1, 2]
    assert tokenizer.stop_tokens == (8,)
    settings = json.loads(tokenizer.files()["tokenizer_config.json"])
    assert (settings["bos_token"], settings["eos_token"]) == (
        "[CLS]" if add_bos else "</s>",
        "</s>",
    )
