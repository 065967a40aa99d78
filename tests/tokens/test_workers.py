"""The number of workers changes nothing but the time, and no worker outlives its command."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

from jaxresume.data.prepare import encoder, pieces, workers
from jaxresume.data.prepare.bad_records import MAX_CHARACTERS
from jaxresume.data.prepare.prepare import prepare
from jaxresume.errors import Error, Refused
from tests.support.bucket import until
from tests.tokens.chats import make_chat_store, turns
from tests.tokens.corpora import DOCUMENTS, FILES, HALTING, many_files, one_file, small_limits
from tests.tokens.stores import contents, jsonl, texts_in, word_tokenizer, write

# JAX warns of any fork, and other tests have started it in this process. The command never does.
pytestmark = [pytest.mark.process, pytest.mark.filterwarnings("ignore:os.fork")]


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    small_limits(monkeypatch)


def test_workers_give_the_same_bytes_from_every_kind_of_file(tmp_path):
    inputs = many_files(tmp_path)
    inputs += [one_file(tmp_path, name)[0][0] for name in FILES if name != "paragraphs.txt"]
    for count in (1, 3):
        prepare(inputs, str(tmp_path / str(count)), workers=count)
    assert contents(tmp_path / "3") == contents(tmp_path / "1")
    assert texts_in(tmp_path / "3") == DOCUMENTS * len(inputs)


@pytest.mark.parametrize("unit", ["paragraph", "file"])
def test_documents_of_many_lines_do_not_depend_on_the_pieces(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(pieces, "CUT_AT", 2000)
    short = "\n\n".join("\n".join(DOCUMENTS[at : at + 3]) for at in range(0, 150, 3))
    lines = f"{short}\n\n" + "\n".join(DOCUMENTS[:200]) + f"\n\n{short}"
    prepare([write(tmp_path / "a.txt", lines)], str(tmp_path / "out"), document=unit, workers=2)
    assert texts_in(tmp_path / "out") == list(pieces.joined(lines.split("\n"), unit))


def test_a_line_that_is_too_long_does_not_swallow_the_next(tmp_path):
    name = write(tmp_path / "a.txt", b"a\n" + b"x" * (MAX_CHARACTERS + 900) + b"\nb\n\0\n\nc")
    found = prepare([name], str(tmp_path / "out"), document="paragraph", skip_bad=True, workers=2)
    assert (texts_in(tmp_path / "out"), found.skipped) == (["a\nb", "c"], 2)


def test_conversations_and_their_warnings_are_the_same(tmp_path, logged):
    odd = {"role": "narrator", "content": "x"}
    chats = [[*[odd] * (at > 20), *turns(f"{at}+{at}?", str(2 * at))] for at in range(100)]
    stores = []
    for count in (1, 3):
        logged.clear()
        options = {"eval_fraction": 0.2, "workers": count}
        stores.append(contents(make_chat_store(tmp_path, chats, **options)))
        assert [line.partition(": the")[0] for line in logged] == [
            f"{tmp_path}/chats.jsonl, line 22"
        ]
        os.rename(tmp_path / "chats", tmp_path / str(count))
    assert stores[0] == stores[1]


def test_the_first_bad_record_is_the_one_that_is_named(tmp_path):
    text = jsonl(DOCUMENTS[:300]) + "oops\n" + jsonl(DOCUMENTS[:20]) + "again\n"
    inputs = [*many_files(tmp_path, 3), write(tmp_path / "b.jsonl", text)]
    inputs.append(write(tmp_path / "c.jsonl.gz", FILES["a.jsonl.gz"][0] * 9 + b"\x1f\x8b\x08"))
    with pytest.raises(Refused, match=r"b\.jsonl, line 301: bad JSON"):
        prepare(inputs, str(tmp_path / "out"), workers=3)
    assert prepare(inputs[:2], str(tmp_path / "out"), workers=2, skip_bad=True).skipped == 2
    assert texts_in(tmp_path / "out") == DOCUMENTS + DOCUMENTS[:300] + DOCUMENTS[:20]


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: 1 / 0, "tokenizing failed there.*ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was ended by SIGKILL.*fewer --workers"),
    ],
)
def test_a_worker_that_fails_is_reported_with_its_place(tmp_path, monkeypatch, fail, message):
    name, out = write(tmp_path / "a.txt", "\n".join(DOCUMENTS)), str(tmp_path / "out")
    split, children = encoder._split, psutil.Process().children()

    def failing(kept, fraction):
        return fail() if DOCUMENTS[400] in kept else split(kept, fraction)

    with monkeypatch.context() as patch:
        patch.setattr(encoder, "_split", failing)
        with pytest.raises(
            Error, match=rf"(?s)a\.txt, line (39\d|40[01]) or soon after.*{message}"
        ):
            prepare([name], out, workers=2)
    assert psutil.Process().children() == children
    prepare([name], out, workers=2)
    assert texts_in(out) == DOCUMENTS


def test_the_input_is_read_only_a_few_jobs_ahead_of_the_results():
    jobs = iter(range(1000))
    with contextlib.closing(workers.in_workers(abs, jobs, 2, str)) as results:
        assert [next(results) for _ in range(50)] == list(range(50))
        assert next(jobs) < 60


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_a_signal_leaves_no_worker_and_another_count_goes_on(tmp_path, processes, logged, number):
    inputs, out = many_files(tmp_path, 3), str(tmp_path / "out")
    prepare(inputs, str(tmp_path / "whole"))
    process = processes.python("-c", HALTING, 5, "prepare", *inputs, "--out", out, "--workers", 3)
    process.until(lambda: "halted" in process.out)
    children = psutil.Process(process.popen.pid).children()
    assert len(children) == 3
    for child in children if number == signal.SIGINT else ():  # As a terminal does.
        child.send_signal(number)
    process.send(number).ends(130 if number == signal.SIGINT else -number)
    until(lambda: all(map(_is_gone, children)))
    assert "Traceback" not in process.err
    prepare(inputs, out, workers=2)
    assert logged[0].startswith("going on after")
    assert contents(out) == contents(tmp_path / "whole")


def test_one_worker_starts_no_thread_no_process_and_no_jax(tmp_path, processes):
    tokenizer = word_tokenizer(tmp_path / "words.json")
    command = ["prepare", *many_files(tmp_path, 3), "--out", tmp_path / "out", "--workers", 1]
    env = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "true"}
    process = processes.python("-c", HALTING, 1, *command, "--tokenizer", tokenizer, env=env)
    process.until(lambda: "halted" in process.out)
    found = psutil.Process(process.popen.pid)
    assert (found.num_threads(), found.children()) == (1, [])
    assert not any("jaxlib" in each.path for each in found.memory_maps())


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_a_container_s_cpu_limit_sets_the_default(tmp_path, monkeypatch, limits, cores):
    for name, text in limits.items():
        write(Path(tmp_path, name), f"{text}\n")
    monkeypatch.setattr(workers, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert workers.usable_cores() == cores
