"""Parts that are made apart are read as the store that one command would have made."""

import datetime
import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from jaxresume.data import fingerprint
from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens import parts, store
from jaxresume.data.tokens.source import open_store
from jaxresume.errors import Refused
from jaxresume.storage import documents
from tests.tokens.chats import DATED, chat_tokenizer, lines, turns
from tests.tokens.corpora import (
    DOCUMENTS,
    FILES,
    HALTING,
    assert_same_batches,
    many_files,
    one_file,
    small_limits,
)
from tests.tokens.stores import contents, jsonl, texts_in, word_tokenizer, write

FIXTURES = Path(__file__).parents[1] / "fixtures"


def make_parts(inputs, out, count, numbers=None, **options):
    """The last part first, unless `numbers` says otherwise."""
    numbers = range(count)[::-1] if numbers is None else numbers
    return [prepare(inputs, str(out), shard=f"{at}/{count}", **options) for at in numbers]


@pytest.mark.parametrize("name", [*FILES, "many"])
def test_every_kind_of_input_is_shared_out_fairly_and_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr("jaxresume.data.prepare.cutting.PIECE_CHARACTERS", 500)
    many = name == "many"
    inputs, flags, expected = (
        (many_files(tmp_path), {}, DOCUMENTS) if many else one_file(tmp_path, name)
    )
    made = make_parts(inputs, tmp_path / "out", 5, **flags)
    assert texts_in(tmp_path / "out") == expected
    assert all(100 <= part.documents <= 140 for part in made)


@pytest.mark.parametrize("unit", ["line", "paragraph"])
def test_a_cut_at_every_byte(tmp_path, unit):
    inputs = [write(tmp_path / "a.txt", "é\r\nb\n\n \r\nc\rd\n"), write(tmp_path / "b.txt", "")]
    inputs.append(write(tmp_path / "c.txt", "e\nf"))
    whole = prepare(inputs, str(tmp_path / "whole"), document=unit)
    last = make_parts(inputs, tmp_path / "out", 20, document=unit)[-1]
    assert last.part.whole.fingerprint == whole.fingerprint


def test_the_batches_and_the_fingerprints_are_those_of_one_go(tmp_path, monkeypatch):
    small_limits(monkeypatch)
    tokenizer = word_tokenizer(tmp_path / "words.json")
    inputs = many_files(tmp_path, 2)
    options = {"eval_fraction": 0.2, "tokenizer": tokenizer, "add_bos": True}
    whole = prepare(inputs, str(tmp_path / "whole"), **options)
    made = make_parts(inputs, tmp_path / "out", 3, [1, 2, 0], **options)
    assert [each.part.missing for each in made] == [[0, 2], [0], []]
    assert made[-1].part.whole.fingerprint == whole.fingerprint
    for side in ("", "eval"):
        names = [str(tmp_path / name / side) for name in ("whole", "out")]
        assert_same_batches(*names)
        one, other = (open_store(name, 9) for name in names)
        assert fingerprint.fingerprint(one) == fingerprint.fingerprint(other)
        assert one.tokenizer == other.tokenizer
        np.testing.assert_equal(pickle.loads(pickle.dumps(other))[3], one[3])
    assert store.held_out_part(str(tmp_path / "out")) == str(tmp_path / "out/eval")


def test_a_run_can_move_to_parts_that_are_too_large_to_read_through(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ONE_FINGERPRINT_UP_TO", 0)

    def seen(name, inputs, count=None):
        out = str(tmp_path / name)
        make_parts(inputs, out, count) if count else prepare(inputs, out)
        return fingerprint.fingerprint(open_store(out, 3))

    inputs = many_files(tmp_path, 2)
    whole, two, three = seen("whole", inputs), seen("2", inputs, 2), seen("3", inputs, 3)
    assert not fingerprint.difference(whole, two)
    assert not fingerprint.difference(two, three)
    path = tmp_path / "in/0000.jsonl"
    path.write_text(path.read_text().replace('"105 ', '"150 '))
    assert "other values in tokens" in fingerprint.difference(two, seen("changed", inputs, 2))
    assert fingerprint.difference(whole, seen("fewer", [str(path)], 2))


def test_conversations_in_parts_keep_the_first_part_s_date(tmp_path):
    name = write(tmp_path / "a.jsonl", lines(turns(f"{x}+{x}?", str(2 * x)) for x in range(60)))
    tokenizer, day = chat_tokenizer(tmp_path / "tokenizer", DATED), datetime.date(2020, 2, 3)
    options = {"chat": True, "tokenizer": tokenizer, "eval_fraction": 0.3}
    whole = prepare([name], str(tmp_path / "whole"), chat_date=day, **options)
    make_parts([name], tmp_path / "out", 3, [1], chat_date=day, **options)
    found = make_parts([name], tmp_path / "out", 3, [0, 2], **options)[-1].part.whole
    assert (found.fingerprint, found.eval.chat) == (whole.fingerprint, whole.eval.chat)
    for side in ("train", "eval"):
        assert_same_batches(tmp_path / "whole" / side, tmp_path / "out" / side, ["documents"], 200)


def test_a_bad_record_is_named_by_its_line_in_the_whole_file(tmp_path):
    text = (jsonl(DOCUMENTS[:250]) + "oops\n").replace("\n", "\r\n") * 2 + jsonl(DOCUMENTS[:99])
    inputs, out = [write(tmp_path / "a.jsonl", text)], tmp_path / "out"
    make_parts(inputs, out, 3, [0])
    with pytest.raises(Refused, match=r"a\.jsonl, line 502: bad JSON.*--skip-bad"):
        make_parts(inputs, out, 3, [2])
    found = make_parts(inputs, out, 3, [2, 1], skip_bad=True)[-1].part.whole
    whole = prepare(inputs, str(tmp_path / "whole"), skip_bad=True)
    assert (found.skipped, found.first_skipped) == (2, whole.first_skipped)
    assert found.fingerprint == whole.fingerprint
    with pytest.raises(Refused, match="made with --skip-bad"):
        make_parts(inputs, out, 3, [1])


@pytest.mark.parametrize("bad", [jsonl(["gone"] * 20)[:-3], b"PK\x03\x04"], ids=["line", "zip"])
def test_a_refused_file_can_be_repaired_and_the_other_parts_stay(tmp_path, monkeypatch, bad):
    monkeypatch.setattr("jaxresume.data.prepare.encoder._BATCH_DOCUMENTS", 2)
    monkeypatch.setattr("jaxresume.data.prepare.tokenizing.SAVE_TOKENS", 1)
    monkeypatch.setattr("jaxresume.data.prepare.part_writer.PartWriter.most_unsaved_tokens", 1)
    for number in range(9):
        write(tmp_path / f"in/{number}.jsonl", jsonl([str(number) * 200]))
    inputs, out, path = [str(tmp_path / "in")], tmp_path / "out", tmp_path / "in/4.jsonl"
    write(path, bad)
    make_parts(inputs, out, 3, [0])
    with pytest.raises(Refused, match=r"4\.jsonl"):
        make_parts(inputs, out, 3, [1])
    write(path, jsonl(["4" * 200] * 9))
    make_parts(inputs, out, 3, [2, 1, 0])
    assert texts_in(out) == [digit * 200 for digit in "0123" + "4" * 9 + "5678"]
    write(path, jsonl(["changed again"]))
    with pytest.raises(Refused, match=r"part-00001\.json .* other inputs"):
        make_parts(inputs, out, 3, [1])


def test_a_missing_part_is_refused_by_number(tmp_path):
    inputs, out = many_files(tmp_path, 3), tmp_path / "out"
    make_parts(inputs, out, 8, [0, 2, 6], eval_fraction=0.2)
    with pytest.raises(Refused, match=r"lacks parts 1,3-5,7 of 8.*--shard 1/8"):
        open_store(str(out), 4)
    make_parts(inputs, out, 8, [1, 3, 4, 7], eval_fraction=0.2)
    with pytest.raises(Refused, match=r"lacks part 5 of 8.*--shard 5/8"):
        open_store(str(out / "eval"), 4)
    assert parts.listed(range(0, 100, 2)).endswith("36,38 and 30 more")


def test_a_part_of_another_command_is_refused_and_changes_nothing(tmp_path):
    inputs, out = [write(tmp_path / "a.txt", "\n".join(DOCUMENTS))], tmp_path / "out"
    make_parts(inputs, out, 2, [0])
    before = contents(out)
    changes = {
        "--shard I/2, not I/3": {"shard": "1/3"},
        "--shard I/2. Nothing": {"shard": None},
        "another tokenizer": {"tokenizer": word_tokenizer(tmp_path / "words.json")},
        "--eval-fraction 0.0, not 0.5": {"eval_fraction": 0.5},
        "--document line, not paragraph": {"document": "paragraph"},
    }
    for message, options in changes.items():
        with pytest.raises(Refused, match=message):
            prepare(inputs, str(out), **{"shard": "1/2", **options})
    with pytest.raises(Refused, match="another number of input files"):
        make_parts([*inputs, write(tmp_path / "b.txt", "b")], out, 2, [1])
    write(tmp_path / "a.txt", "\n".join(DOCUMENTS).replace("105 ", "150 "))
    with pytest.raises(Refused, match=r"other content \(a\.txt"):
        make_parts(inputs, out, 2, [1])
    assert contents(out) == before
    prepare(inputs, str(tmp_path / "whole"))
    with pytest.raises(Refused, match="made with no --shard"):
        make_parts(inputs, tmp_path / "whole", 2)


def test_parts_from_separate_disks_can_be_copied_together_only_if_they_match(tmp_path):
    inputs = many_files(tmp_path, 3)
    make_parts(inputs, tmp_path / "a", 2, [0])
    make_parts(inputs, tmp_path / "b", 2, [1])
    make_parts([str(tmp_path / "in/0000.jsonl")], tmp_path / "c", 2, [1])
    for name in "ca":
        shutil.copytree(tmp_path / name, tmp_path / "out", dirs_exist_ok=True)
    with pytest.raises(Refused, match=r"has part 1 from another store.*--shard 1/2"):
        open_store(str(tmp_path / "out"), 4)
    shutil.copytree(tmp_path / "b", tmp_path / "out", dirs_exist_ok=True)
    assert texts_in(tmp_path / "out") == DOCUMENTS


@pytest.mark.parametrize("shard", ["3/3", "1", "-1/2", "0/0", "a/b"])
def test_a_shard_that_is_none_is_refused(tmp_path, shard):
    with pytest.raises(Refused, match="--shard"):
        prepare([__file__], str(tmp_path / "out"), shard=shard)


def test_a_first_part_that_fails_at_once_does_not_fix_the_flags(tmp_path):
    inputs = [write(tmp_path / "a.jsonl", jsonl(DOCUMENTS, "body"))]
    with pytest.raises(Refused, match="no field 'text'"):
        make_parts(inputs, tmp_path / "out", 2)
    make_parts(inputs, tmp_path / "out", 2, field="body")
    assert texts_in(tmp_path / "out") == DOCUMENTS


def test_a_store_with_an_empty_side_is_refused(tmp_path):
    inputs = many_files(tmp_path, 1)
    with pytest.raises(Refused, match="no documents in any part"):
        make_parts(inputs, tmp_path / "two", 2, eval_fraction=1e-9)
    with pytest.raises(Refused, match="no document for evaluation"):
        make_parts(inputs, tmp_path / "one", 1, eval_fraction=1e-9)
    assert make_parts(inputs, tmp_path / "one", 1)[0].documents == len(DOCUMENTS)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("part-00001/00000.tokens.bin", None, "00000.tokens.bin is missing"),
        ("part-00001/00000.tokens.bin", lambda x: x[1:], "00000.tokens.bin has .* bytes, not"),
        ("part-00001/00000.ends.bin", lambda x: x[::-1], "00001/00000.ends.bin does not match"),
        ("part-00001.json", lambda x: x.replace(b'"count": 0', b'"count": 1'), "part 1 wrote"),
        ("token-store.json", lambda x: x.replace(b'"parts": 2', b'"parts": 1'), "not as it was"),
        *(
            ("token-store.json", lambda x, n=n: x.replace(b'"format": 4', b'"format": %d' % n), "")
            for n in (1, 2, 3, 5)
        ),
    ],
)
def test_damage_is_refused(tmp_path, file, change, message):
    make_parts(many_files(tmp_path, 1), tmp_path / "out", 2)
    path = tmp_path / "out" / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(Refused, match=f"damaged.*{message}") as refusal:
        open_store(str(tmp_path / "out"), 4)
    if file.startswith("part-"):
        assert "delete part-00001.json there" in str(refusal.value)
        (tmp_path / "out/part-00001.json").unlink()
        make_parts([str(tmp_path / "in")], tmp_path / "out", 2, [1])
        assert texts_in(tmp_path / "out") == DOCUMENTS


def test_format_4_stays_as_it_is_and_older_readers_refuse_it(tmp_path):
    frozen = FIXTURES / "tokens-4/store"
    make_parts([str(FIXTURES / "tokens-1/text.txt")], tmp_path / "out", 3, eval_fraction=0.2)
    assert contents(tmp_path / "out") == contents(frozen)
    for side in ("train", "eval"):
        old, new = (open_store(str(x / side), 31) for x in (FIXTURES / "tokens-1/store", frozen))
        assert old.content == new.content
    for name in ("prepare.json", "train/token-store.json", "eval/token-store.json"):
        with pytest.raises(Refused, match=r"format version 4.*Upgrade"):
            documents.read(frozen / name, newest=2)


@pytest.mark.process
@pytest.mark.parametrize(
    "name",
    [
        "a.jsonl",
        *(pytest.param(x, marks=pytest.mark.full) for x in ("a.jsonl.gz", "groups.parquet")),
    ],
)
def test_a_killed_part_goes_on_to_the_same_bytes(tmp_path, monkeypatch, processes, logged, name):
    small_limits(monkeypatch)
    inputs, out = one_file(tmp_path, name)[0], tmp_path / "out"
    make_parts(inputs, tmp_path / "whole", 2)
    command = ["prepare", *inputs, "--out", out, "--shard", "1/2", "--workers", 2]
    process = processes.python("-c", HALTING, 3, *command)
    process.until(lambda: "halted" in process.out)
    make_parts(inputs, out, 2, [0])
    if name == "a.jsonl":
        with pytest.raises(Refused, match=f"part 1 of .* by process {process.popen.pid}"):
            make_parts(inputs, out, 2, [1])
    process.send(signal.SIGKILL).ends(-signal.SIGKILL)
    with pytest.raises(Refused, match="lacks part 1 of 2"):
        open_store(str(out), 4)
    if name == "a.jsonl.gz":
        (out / "part-00001/00001.ends.bin").unlink()
    make_parts(inputs, out, 2, [1])
    assert logged[0].startswith("going on after")
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.process
def test_the_commands_can_all_start_at_once(tmp_path, processes):
    command = ["prepare", *many_files(tmp_path), "--out", tmp_path / "out", "--eval-fraction", 0.1]
    started = [processes.jaxresume(*command, "--shard", f"{x}/4", "--json") for x in range(4)]
    assert sum(json.loads(each.ends(0).out)["documents"] for each in started) == len(DOCUMENTS)
    assert sorted(os.listdir(tmp_path / "out")) == ["eval", "prepare.json", "train"]
    said = processes.jaxresume(*command, "--shard", "2/4").ends(0).out
    assert said.startswith("part 2/4")
    assert prepare(command[1:2], str(tmp_path / "whole"), eval_fraction=0.1).fingerprint in said


@pytest.mark.full
@pytest.mark.process
def test_a_run_moves_from_a_store_made_in_one_go_to_its_parts(tmp_path, processes):
    inputs = many_files(tmp_path, 3)
    prepare(inputs, str(tmp_path / "whole"), eval_fraction=0.2)
    make_parts(inputs, tmp_path / "parts", 4, eval_fraction=0.2)

    def train(run, store, steps):
        name = str(tmp_path / store)
        config = {
            "run_dir": str(tmp_path / run),
            "task": {"name": "gpt", "layers": 1, "heads": 1, "width": 8},
            "data": {"train": name, "eval": name, "packing": "documents", "batch_size": 4},
            "train": {"steps": steps},
        }
        path = write(tmp_path / "config.yaml", json.dumps(config))
        return processes.train(path).ends(0).err

    train("straight", "whole", 6)
    train("moved", "whole", 3)
    assert "warning" not in train("moved", "parts", 6)
    processes.jaxresume("compare", tmp_path / "straight", tmp_path / "moved").ends(0)


@pytest.mark.full
def test_a_thousand_parts_keep_few_files_open(tmp_path):
    texts = [f"{number:>64000}" for number in range(1100)]  # Too much to be held in memory.
    inputs, out = [write(tmp_path / "a.txt", "\n".join(texts))], tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxresume.data.prepare.shared_files._SAMPLED_BLOCKS", 1)
        make_parts(inputs, out, 1100)
    before = psutil.Process().num_fds()
    source = open_store(str(out), 64000, "documents")
    assert len({row.tobytes() for row in source.read(np.arange(len(source)))["tokens"]}) == 1100
    assert psutil.Process().num_fds() - before < 200
