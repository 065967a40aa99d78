import contextlib
import json
import shutil

import pytest

import jaxresume as jr
from jaxresume.cli import tables
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.goodput import PARTS
from jaxresume.run.directory.history import History
from jaxresume.run.directory.journal import JournalWriter
from jaxresume.run.directory.rows import Evaluation
from jaxresume.run.directory.summaries import ReplayCheck
from jaxresume.tools.status import status
from tests.support.loops import loop
from tests.support.runs import ending, lines, on_disk


def text(run):
    return "\n".join(tables.status(status(run)))


def test_each_attempt_and_how_it_ended(eventful):
    before, now = on_disk(eventful), status(eventful)
    assert on_disk(eventful) == before
    assert (now.state, now.step, now.last_step, now.checkpoint_step) == ("finished", 9, 9, 9)
    assert [(a.outcome, a.from_step, a.to_step, a.superseded_steps) for a in now.attempts] == [
        ("killed", 0, 5, 2),
        ("preempted", 3, 7, 0),
        ("finished", 7, 9, 0),
    ]
    assert [a.replays for a in now.attempts] == [[], [ReplayCheck(4, 5, "identical")], []]
    assert "preempted: SIGTERM" in text(eventful)


def test_goodput_accounts_for_the_time_from_first_launch_to_last_ending(eventful):
    now = status(eventful)
    parts = [getattr(now.goodput, part) for part in PARTS]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(now.goodput.wall)
    elapsed = ending(eventful, 3)["time"] - now.attempts[0].launched
    assert now.goodput.wall == pytest.approx(elapsed, abs=1e-3)


def test_repeated_steps_cost_what_their_rows_say(eventful):
    file = eventful / "attempts/1/history/0.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    first = lines(eventful, "history")[0]["time"]
    slowed = [{**x, "time": first + 100 * (x["step"] - 1)} if "time" in x else x for x in rows]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in slowed))
    assert status(eventful).goodput.repeated == pytest.approx(200)


def test_a_failure_a_kill_and_a_finish_by_hand(run_dir):
    loop(run_dir, crash_at=3)
    now = status(run_dir)
    assert (now.state, now.step, now.checkpoint_step, now.checkpoint_age) == (
        ("failed", 2, None, None)
    )
    assert "failed: Crash()" in text(run_dir)
    (run_dir / "attempts/1/end.json").unlink()
    assert (status(run_dir).state, status(run_dir).outcome) == ("stopped", "killed")
    loop(run_dir, each=lambda run: run.finish())
    now = status(run_dir)
    assert (now.state, now.step, now.last_step) == ("finished", 1, 1)
    assert now.attempts[0].superseded_steps == 2


def test_a_fork_does_not_count_what_it_inherited(eventful):
    shutil.rmtree(eventful / "attempts/3")
    (eventful / "attempts/2/end.json").unlink()
    for saves in eventful.glob("attempts/*/saves"):
        shutil.rmtree(saves)
    about = {"format": 1, "forked_from": {"run": "old\x1b[2J", "step": 7}}
    (eventful / "run.json").write_text(json.dumps(about))
    now = status(eventful)
    assert (now.state, now.step, now.goodput.wall) == ("stopped", 7, 0)
    assert [attempt.outcome for attempt in now.attempts] == ["inherited"] * 2
    assert "forked from  old?[2J at step 7" in text(eventful)


def test_damage_costs_only_what_is_damaged(eventful):
    for name in ("run.json", "checkpoints/9/manifest.json", "attempts/1/attempt.json"):
        (eventful / name).write_text("{")
    now = status(eventful)
    assert (now.step, now.checkpoint_age, len(now.attempts)) == (9, None, 3)
    shutil.rmtree(eventful / "attempts")
    assert "no time spent yet" in text(eventful)
    with pytest.raises(jr.Refused, match="There is no run"):
        status(eventful / "checkpoints")


@pytest.mark.process
def test_the_command_prints_json_and_imports_no_jax(eventful, processes):
    command = ("-X", "importtime", "-m", "jaxresume", "status", eventful, "--json")
    done = processes.python(*command).ends(0)
    assert "jax" not in {line.split("|")[-1].strip() for line in done.err.splitlines()}
    keys = ("state", "step", "last_step", "checkpoint_step")
    assert [json.loads(done.out)[key] for key in keys] == ["finished", 9, 9, 9]


@pytest.mark.parametrize("step", [1, 999, 5000, 29_999, None])
def test_the_latest_evaluation_is_found_however_far_back_it_is(run_dir, step):
    loop(run_dir)
    directory = RunDirectory(run_dir)
    shutil.rmtree(directory.history(1))
    with contextlib.closing(JournalWriter(directory.history(1))) as writer:
        for at in sorted({1, step}) if step else ():
            writer.add(Evaluation({"loss": at}).to_line(at))
    found = History(directory).latest_evaluation(30_000)
    assert (found and found.evaluation.metrics["loss"]) == step
