"""Reruns, kills and the held-out split."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from jaxresume.data.prepare import encoder, tokenizing
from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens.source import is_store, open_store
from jaxresume.errors import Refused
from tests.tokens.stores import contents, jsonl, make_store, texts_in, word_tokenizer, write

NUMBERS = [f"number {number}" for number in range(2000)]

# The real command with frequent saves. It halts just before the n-th rename, which is what commits.
HALTING = """
import itertools, os, signal, sys
from jaxresume.cli.main import main
from jaxresume.data.prepare import encoder, tokenizing

tokenizing.SAVE_TOKENS, encoder._BATCH_DOCUMENTS = 5000, 100
count, halt = itertools.count(1), int(sys.argv.pop(1))

def audit(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith(".draft") and next(count) == halt:
        print("halted", flush=True)
        signal.pause()

sys.addaudithook(audit)
main()
"""


def two_files(folder):
    first = write(folder / "a.txt", "\n".join(NUMBERS[:700]))
    return [first, write(folder / "b.jsonl", jsonl(NUMBERS[700:]))]


@pytest.mark.process
# Before the request; before the first save; in each file; between the manifests of the two sides.
@pytest.mark.parametrize(("halt", "kept"), [(1, 0), (4, 0), (5, 500), (7, 1500), (10, 2000)])
def test_after_a_kill_it_goes_on_to_the_same_bytes(tmp_path, processes, logged, halt, kept):
    inputs, out = two_files(tmp_path), str(tmp_path / "out")
    expected = prepare(inputs, str(tmp_path / "whole"), eval_fraction=0.2)
    command = ["prepare", *inputs, "--out", out, "--eval-fraction", 0.2]
    process = processes.python("-c", HALTING, halt, *command)
    process.until(lambda: "halted" in process.out)
    if halt == 5:
        with pytest.raises(Refused, match=f"being prepared by process {process.popen.pid}"):
            prepare(inputs, out, eval_fraction=0.2)
    process.send(signal.SIGKILL).ends(-signal.SIGKILL)
    if halt > 1:
        for name in (out, f"{out}/train"):
            assert is_store(name)
            with pytest.raises(Refused, match=r"not finished.*same prepare command"):
                open_store(name, 8)
        before = contents(out)
        with pytest.raises(Refused, match="another number of input files"):
            prepare(inputs[:1], out, eval_fraction=0.2)
        assert contents(out) == before
    assert prepare(inputs, out, eval_fraction=0.2).fingerprint == expected.fingerprint
    assert logged == ([f"going on after {kept:,} documents"] if kept else [])
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.process
def test_the_command_reports_and_exits_with_2_on_bad_input(tmp_path, processes):
    name, out = write(tmp_path / "a.txt", "ab\n\ncde\n"), tmp_path / "out"
    done = processes.jaxresume("prepare", name, "--out", out, "--json", fresh=True).ends(0)
    found = json.loads(done.out)
    assert (found["documents"], found["tokens"]) == (2, 7)
    assert found["fingerprint"] == prepare([name], str(out)).fingerprint
    assert "2 documents" in done.err
    write(Path(name), b"a\n\xff")
    failed = processes.jaxresume("prepare", name, "--out", tmp_path / "b", fresh=True).ends(2)
    assert failed.err.startswith(f"error: {name}, line 2:")


def test_a_finished_store_is_left_alone(tmp_path):
    inputs, out = two_files(tmp_path), tmp_path / "out"
    first = prepare(inputs, str(out))
    stamps = {path: path.stat().st_mtime_ns for path in (out, *out.iterdir())}
    moved = shutil.copy(inputs[0], tmp_path / "moved.txt")
    assert prepare([str(moved), inputs[1]], str(out)) == first
    changes = {
        "--field text, not body": {"field": "body"},
        "--document line, not file": {"document": "file"},
        "--eval-fraction 0.0, not 0.5": {"eval_fraction": 0.5},
        "another tokenizer": {"tokenizer": word_tokenizer(tmp_path / "words.json")},
    }
    for message, options in changes.items():
        with pytest.raises(Refused, match=message):
            prepare(inputs, str(out), **options)
    write(Path(inputs[1]), jsonl(NUMBERS[700:]).replace("1999", "1990"))
    with pytest.raises(Refused, match=r"other content .*b\.jsonl"):
        prepare(inputs, str(out))
    assert stamps == {path: path.stat().st_mtime_ns for path in (out, *out.iterdir())}


def test_a_folder_of_other_files_is_refused(tmp_path):
    inputs = two_files(tmp_path)
    with pytest.raises(Refused, match="holds other files"):
        prepare(inputs, str(tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["a.txt", "b.jsonl"]


def test_a_new_volume_is_accepted_and_its_own_files_are_not_touched(tmp_path, monkeypatch):
    out, real_scandir = tmp_path / "volume", os.scandir
    own = {"lost+found/#12": b"", ".DS_Store": b"", "System Volume Information/a": b""}
    for name in own:
        write(out / name, b"")

    def scandir(path="."):
        if str(path).endswith("lost+found"):  # As for any user but root, who may run the tests.
            raise PermissionError(13, "Permission denied", path)
        return real_scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        with pytest.raises(Refused, match="line 1"):
            prepare([write(tmp_path / "bad.jsonl", "oops")], str(out))
        prepare(two_files(tmp_path), str(out))
    assert texts_in(out) == NUMBERS
    assert contents(out).items() >= own.items()


def with_bad_records(folder):
    """Three kinds of file, each with a bad record after every 100 good ones."""
    files = {"a.csv": ["id,text"], "b.json": [], "c.jsonl": []}
    for number, text in enumerate(NUMBERS[:1800]):
        name = list(files)[number // 600]
        is_table = name == "a.csv"
        files[name].append(f'{number},"{text}"' if is_table else json.dumps({"text": text}))
        if number % 100 == 99:
            files[name].append("1,2,3" if is_table else '{"text": null}')
    files["b.json"] = ["[", ",".join(files["b.json"]), "]"]
    return [write(folder / name, "\n".join(lines)) for name, lines in files.items()]


@pytest.mark.process
# With the last save ending in each file; before the manifest.
@pytest.mark.parametrize("halt", [4, 5, 6, 8])
def test_after_a_kill_the_same_records_are_skipped_and_counted(tmp_path, processes, halt):
    inputs, out = with_bad_records(tmp_path), str(tmp_path / "out")
    expected = prepare(inputs, str(tmp_path / "whole"), skip_bad=True)
    process = processes.python("-c", HALTING, halt, "prepare", *inputs, "--out", out, "--skip-bad")
    process.until(lambda: "halted" in process.out)
    process.send(signal.SIGKILL).ends(-signal.SIGKILL)
    for _ in ("unfinished", "finished"):
        with pytest.raises(Refused, match="made with --skip-bad"):
            prepare(inputs, out)
        found = prepare(inputs, out, skip_bad=True)
        assert (found.skipped, found.first_skipped) == (18, expected.first_skipped)
        assert contents(out) == contents(tmp_path / "whole")
    assert texts_in(out) == NUMBERS[:1800]


def test_skip_bad_can_be_added_after_a_refusal(tmp_path, logged):
    inputs, out = [*two_files(tmp_path), *with_bad_records(tmp_path)], str(tmp_path / "out")
    with pytest.raises(Refused, match="line 102"):
        prepare(inputs, out)
    assert prepare(inputs, out, skip_bad=True).skipped == 18
    assert logged[0] == "going on after 2,000 documents"
    assert texts_in(out) == NUMBERS + NUMBERS[:1800]


@pytest.mark.parametrize("state", ["begun", "finished"])
def test_a_store_that_holds_a_table_as_plain_text_stays_so(tmp_path, logged, state):
    """The first release made these two with `prepare stories.csv --field text`."""
    fixture = Path(__file__).parents[1] / "fixtures/table-as-text"
    out = shutil.copytree(fixture / state, tmp_path / "out")
    prepare([str(fixture / "stories.csv")], str(out), field="text")
    assert contents(out) == contents(fixture / "finished")
    assert "stories.csv as plain text" in logged[0]


def test_a_repaired_file_is_read_again_and_the_ones_before_it_are_not(
    tmp_path, monkeypatch, logged
):
    monkeypatch.setattr(tokenizing, "SAVE_TOKENS", 1000)
    monkeypatch.setattr(encoder, "_BATCH_DOCUMENTS", 100)
    inputs, out = two_files(tmp_path), str(tmp_path / "out")
    write(Path(inputs[1]), jsonl(["to be deleted"] * 500) + "oops")
    with pytest.raises(Refused, match="line 501"):
        prepare(inputs, out)
    two_files(tmp_path)
    with pytest.raises(Refused, match="other content"):
        prepare(inputs[::-1], out)

    def interrupt(now):
        if now.documents > 1000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(inputs, out, on_progress=interrupt)
    assert logged == ["going on after 700 documents"]
    with pytest.raises(Refused, match="other content"):
        prepare([inputs[0], write(tmp_path / "c.txt", "c")], out)
    prepare(inputs, out)
    assert texts_in(out) == NUMBERS


def test_the_fingerprint_follows_the_documents_alone(tmp_path):
    def fingerprint(name, texts):
        return prepare([write(tmp_path / name, jsonl(texts))], f"{tmp_path / name}.out").fingerprint

    same = prepare(two_files(tmp_path), str(tmp_path / "out")).fingerprint
    assert fingerprint("one.jsonl", NUMBERS) == same
    assert fingerprint("other.jsonl", NUMBERS[::-1]) != same


def test_the_split_keeps_every_document_and_its_copies_together(tmp_path):
    out = make_store(tmp_path, NUMBERS * 2, eval_fraction=0.1)
    train, held_out = texts_in(f"{out}/train"), texts_in(f"{out}/eval")
    assert sorted(train + held_out) == sorted(NUMBERS * 2)
    assert not set(train) & set(held_out)
    assert 320 < len(held_out) < 480
    assert open_store(out, 8).content == open_store(f"{out}/train", 8).content
    assert open_store(out, 8).content != open_store(f"{out}/eval", 8).content


@pytest.mark.parametrize(("fraction", "message"), [(1e-9, "no document for eval"), (1, "below 1")])
def test_a_split_with_an_empty_side_is_refused(tmp_path, fraction, message):
    with pytest.raises(Refused, match=message):
        make_store(tmp_path, eval_fraction=fraction)
    assert not is_store(str(tmp_path / "store"))
