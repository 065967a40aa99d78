"""`prepare --chat`: its inputs, bad records, reruns and summary."""

import csv
import datetime
import gzip
import io
import json
import signal

import pyarrow
import pyarrow.parquet
import pytest

from jaxresume.data.prepare import encoder, tokenizing
from jaxresume.data.prepare.prepare import prepare
from jaxresume.errors import Refused
from tests.tokens.chats import (
    DATED,
    TEMPLATES,
    chat_tokenizer,
    lines,
    make_chat_store,
    shown,
    turns,
)
from tests.tokens.stores import contents, write
from tests.tokens.test_prepare import HALTING

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
RECORDS = [
    {"messages": turns('a "b", c', "d\ne")},
    {"messages": [*turns("f"), CALL], "tools": [{"name": "f"}]},
]
SUMS = [turns(f"{n} + 1?", f"{n + 1}") for n in range(300)]
DAY = datetime.date(2024, 2, 29)


@pytest.fixture
def chat(tmp_path):
    return {"chat": True, "tokenizer": chat_tokenizer(tmp_path / "tokenizer")}


def as_table(records):
    table = io.StringIO()
    writer = csv.DictWriter(table, ["tools", "messages"])
    writer.writeheader()
    writer.writerows({key: json.dumps(value) for key, value in x.items()} for x in records)
    return table.getvalue()


def as_parquet(records):
    file = io.BytesIO()
    columns = {key: [record.get(key) for record in records] for key in ("tools", "messages")}
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("a.json", lambda records: json.dumps(records, indent=2)),
        ("a.jsonl.gz", lambda records: gzip.compress(lines(records).encode())),
        ("a.txt", lines),
        ("a.csv", as_table),
        ("a.parquet", as_parquet),
    ],
)
def test_every_format_gives_the_same_store(tmp_path, chat, logged, name, spell):
    expected = prepare([write(tmp_path / "b.jsonl", lines(RECORDS))], str(tmp_path / "b"), **chat)
    found = prepare([write(tmp_path / name, spell(RECORDS))], str(tmp_path / "a"), **chat)
    assert found.fingerprint == expected.fingerprint
    assert not logged


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    tool = {"name": "f", "properties": {key: {"type": "any"} for key in arguments}}
    return {"messages": [*turns("q"), {**CALL, "tool_calls": [call]}], "tools": [tool]}


def test_parquet_adds_no_keys_of_other_rows(tmp_path, chat):
    records = [calling({"city": "Oslo"}), calling({"sum": [{"a": 1}, None, {"b": 2}]})]
    prepare([write(tmp_path / "a.parquet", as_parquet(records))], str(tmp_path / "a"), **chat)
    assert shown(tmp_path / "a") == shown(make_chat_store(tmp_path, records))


def test_a_null_in_json_stays_and_so_does_one_in_json_text_in_parquet(tmp_path, chat):
    record = calling({"city": None, "days": 2})
    as_text = as_parquet([{key: json.dumps(value) for key, value in record.items()}])
    prepare([write(tmp_path / "a.parquet", as_text)], str(tmp_path / "a"), **chat)
    for out in (tmp_path / "a", make_chat_store(tmp_path, [record])):
        assert '{"city": null, "days": 2}' in shown(out)[0]


def test_a_map_in_parquet_is_an_object(tmp_path, chat):
    kind = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))
    tools = pyarrow.array([[[("name", "f"), ("about", None)]]], kind)
    table = pyarrow.table({"messages": [turns("q", "a")], "tools": tools})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    prepare([str(tmp_path / "a.parquet")], str(tmp_path / "a"), **chat)
    assert '[{"name": "f", "about": null}]' in shown(tmp_path / "a")[0]


def test_sharegpt_is_read_from_its_field(tmp_path):
    messages = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    out = make_chat_store(tmp_path / "a", [{"conversations": messages}], field="conversations")
    assert shown(out) == shown(make_chat_store(tmp_path / "b", [turns("q", "a")]))


def test_a_record_can_set_the_templates_variables(tmp_path):
    record = {
        "messages": turns("q", "a"),
        "documents": [{"text": "D"}],
        "chat_template_kwargs": {"mood": "calm"},
    }
    template = "{{ mood }} {{ documents[0].text if documents }} " + TEMPLATES["no prompt"]
    out = make_chat_store(tmp_path, [record], template)
    assert shown(out) == ["calm D user: q</s>\nassistant: «a</s>»\n"]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"text": "hi"}, "there is no field 'messages'"),
        ({"messages": None}, "'messages' is missing or null"),
        ({"messages": []}, "'messages' is empty"),
        ({"messages": "hello"}, "text that is not JSON"),
        (["q", "a"], "message 1 is of type str"),
        ([{"content": "q"}], "the role of message 1 is missing"),
        ([*turns("q", "a"), {"role": "Assistant", "content": "b"}], "Write 'assistant'"),
        (turns("q"), "no message has the role 'assistant'.*'user'"),
        (turns("q", None), "content of message 2 is missing"),
        (turns("q", 42), "content of message 2 is of type int"),
        (turns([{"type": "image"}], "a"), "of the type 'image'"),
        (turns([{"type": "text", "text": "q"}], "a"), "a list of parts"),
        (turns("q", "\ud83d"), "half of a surrogate pair"),
        ([{"from": "observation", "value": "7"}], "is from 'observation'"),
        ([{"role": "critic", "content": "c"}, *turns("q", "a")], "fails on it: .* not critic"),
        ([*turns("q"), {"role": "assistant", "content": "a", "weight": 0}], "nothing in it"),
        ([*turns("q"), {"role": "assistant", "content": "a", "weight": 0.5}], "must be 0 or 1"),
        ({"messages": turns("q", "a"), "tools": ["f"]}, "'tools' .* list of objects"),
    ],
)
def test_a_bad_record_is_named_by_line_or_skipped(tmp_path, record, problem):
    records = [turns("q", "a"), record, turns("r", "b")]
    with pytest.raises(Refused, match=rf"chats\.jsonl, line 2: .*{problem}.*--skip-bad"):
        make_chat_store(tmp_path, records, TEMPLATES["brackets"])
    out = make_chat_store(tmp_path, records, TEMPLATES["brackets"], skip_bad=True)
    assert shown(out) == ["<s>[Q] q [/Q]« a</s>»", "<s>[Q] r [/Q]« b</s>»"]


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ("", "message 2 .* content is null or missing.* no tool calls"),
        ("{{ m.tool_calls }}", 'message 2 .* content is null or missing.* "content": ""'),
        ("{{ raise_exception('No calls') if m.tool_calls }}", "fails on it: No calls"),
    ],
)
def test_a_call_without_content_is_named_if_it_is_the_cause(tmp_path, more, problem):
    template = TEMPLATES["no prompt"].replace("{{ m.content }}", more + "{{ '' + m.content }}")
    with pytest.raises(Refused, match=problem):
        make_chat_store(tmp_path, [[*turns("q"), {**CALL, "content": None}]], template)


def test_plain_text_is_no_chat(tmp_path, chat):
    with pytest.raises(Refused, match=r"only plain text in .*a\.txt"):
        prepare([write(tmp_path / "a.txt", "Hello")], str(tmp_path / "out"), **chat)


@pytest.mark.parametrize("field", [None, "messages"])
def test_messages_without_the_flag_get_a_hint(tmp_path, logged, field):
    for name, spell in (("a.jsonl", lines), ("a.parquet", as_parquet)):
        with pytest.raises(Refused, match="give --chat"):
            prepare([write(tmp_path / name, spell(RECORDS))], str(tmp_path / "out"), field=field)
    prepare([write(tmp_path / "a.csv", as_table(RECORDS))], str(tmp_path / "out"), field=field)
    assert "give --chat" in logged[0]


@pytest.mark.parametrize("option", [{"chat_template": "a.jinja"}, {"chat_date": DAY}])
def test_chat_flags_need_chat(tmp_path, option):
    with pytest.raises(Refused, match="Give --chat too"):
        prepare([write(tmp_path / "a.txt", "Hello")], str(tmp_path / "out"), **option)


def test_the_split_depends_on_the_conversations_alone(tmp_path):
    def held_out(name, template):
        out = make_chat_store(tmp_path / name, SUMS[:40] * 2, template, eval_fraction=0.25)
        answers = (shown(f"{out}/{part}") for part in ("train", "eval"))
        train, held = ({text.split("«")[1].split("<")[0] for text in x} for x in answers)
        assert len(train) + len(held) == 40
        return held

    assert held_out("a", TEMPLATES["plain"]) == held_out("b", TEMPLATES["tagged"])


def test_a_store_keeps_its_date_and_refuses_other_settings(tmp_path, chat):
    today = datetime.date.today()
    (text,) = shown(make_chat_store(tmp_path / "now", SUMS[:1], DATED))
    assert text[:11] in {f"{day:%d %b %Y}" for day in (today, datetime.date.today())}
    out = make_chat_store(tmp_path, SUMS[:1], DATED, chat_date=DAY)
    before, inputs = contents(out), [str(tmp_path / "chats.jsonl")]
    assert shown(out)[0].startswith("29 Feb 2024")
    assert prepare(inputs, out, **chat).chat_date == "2024-02-29"
    other = write(tmp_path / "other.jinja", TEMPLATES["tagged"])
    for message, options in {
        "--chat-date 2024-02-29, not": {"chat_date": today},
        "another chat template": {"chat_template": other},
        "made with --chat": {"chat": False},
    }.items():
        with pytest.raises(Refused, match=message):
            prepare(inputs, out, **{**chat, **options})
    assert contents(out) == before


def test_a_rerun_drops_the_mask_beyond_the_last_save(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "SAVE_TOKENS", 500)
    monkeypatch.setattr(encoder, "_BATCH_DOCUMENTS", 4)
    options = {"tokenizer": chat_tokenizer(tmp_path / "tokenizer", DATED), "eval_fraction": 0.2}
    whole = make_chat_store(tmp_path / "a", SUMS[:40], chat_date=DAY, **options)

    def interrupt(progress):
        if progress.documents == 28:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_chat_store(tmp_path, SUMS[:40], chat_date=DAY, on_progress=interrupt, **options)
    assert contents(make_chat_store(tmp_path, SUMS[:40], **options)) == contents(whole)


@pytest.mark.process
def test_the_command_goes_on_after_a_kill_on_another_day(tmp_path, processes):
    tokenizer = chat_tokenizer(tmp_path / "tokenizer", DATED)
    whole = make_chat_store(tmp_path, SUMS, tokenizer=tokenizer, chat_date=DAY)
    out = tmp_path / "out"
    command = ["prepare", tmp_path / "chats.jsonl", "--chat", "--tokenizer", tokenizer]
    first = processes.python("-c", HALTING, 6, *command, "--out", out, "--chat-date", DAY)
    first.until(lambda: "halted" in first.out)
    first.send(signal.SIGKILL).ends(-signal.SIGKILL)
    second = processes.jaxresume(*command, "--out", out, fresh=True).ends(0)
    assert "going on after 100 documents" in second.err
    assert contents(out) == contents(whole)
    # 9 answers have one digit, 90 have two and 201 have three. Each ends with one more token.
    assert "300 conversations" in second.out
    assert f"{9 * 2 + 90 * 3 + 201 * 4:,} tokens (" in second.out
    assert "2024-02-29 is today" in second.out
