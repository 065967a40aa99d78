"""The history, the evaluations in it, and the self-check that it makes possible."""

import signal

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.run.directory import journal
from jaxresume.run.resume import environment
from jaxresume.storage import files
from tests.support.loops import Crash, loop, make_stream
from tests.support.runs import assert_same_run, history, lines, steps


@pytest.fixture
def baseline(tmp_path):
    loop(tmp_path / "baseline")
    return tmp_path / "baseline"


def test_rows_say_what_the_contract_says(baseline):
    rows = history(baseline)
    assert [row["step"] for row in rows] == list(range(1, 10))
    assert [row["epoch"] for row in rows] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert [row["examples"] for row in rows] == [4, 8, 10, 14, 18, 20, 24, 28, 30]
    assert len({row["batch"] for row in rows}) == 9


def test_lost_steps_are_run_again_and_found_identical(run_dir, baseline, caplog):
    loop(run_dir, crash_at=6)
    loop(run_dir, crash_at=5)
    assert [row["step"] for row in history(run_dir)] == [1, 2, 3, 4]
    loop(run_dir)
    assert "step 4 run again: identical" in caplog.text
    assert "steps 4-5 run again: identical" in caplog.text
    assert_same_run(run_dir, baseline)


def test_a_torn_last_line_is_harmless(run_dir, baseline, caplog):
    loop(run_dir, crash_at=6)
    file = run_dir / "attempts/1/history/0.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    caplog.clear()
    assert len(history(run_dir)) == 4
    loop(run_dir)
    assert [record for record in caplog.records if record.levelname != "INFO"] == []
    assert_same_run(run_dir, baseline)


def test_a_damaged_line_is_reported_and_the_rest_is_read(baseline, caplog):
    file = baseline / "attempts/1/history/0.jsonl"
    file.write_bytes(file.read_bytes().replace(b'{"step":4', b"\0\0"))
    assert [row["step"] for row in history(baseline)] == [1, 2, 3, 5, 6, 7, 8, 9]
    assert "1 damaged lines" in caplog.text


def changing_record(number, value):
    def transform(record, _):
        return {"id": record["id"], "extra": np.float32(value * (record["id"] == number))}

    return make_stream(40, transform=transform, shuffle=False, epochs=1)


def test_a_batch_that_differs_stops_the_run_each_time_and_is_never_saved(run_dir):
    loop(run_dir, changing_record(17, 1), every_steps=3, crash_at=6)
    for _ in range(2):
        with pytest.raises(jr.Refused, match=r"Step 5 was run before.*another batch"):
            loop(run_dir, changing_record(17, 2), every_steps=5)
        assert steps(run_dir) == [3]
    assert loop(run_dir, changing_record(17, 2), allow_change=["data.transform"]).step == 10


def test_other_bytes_on_another_platform_only_warn(run_dir, monkeypatch, caplog):
    loop(run_dir, changing_record(13, 1), every_steps=3, crash_at=6)
    monkeypatch.setattr(environment, "_processor", lambda: "another one")
    assert loop(run_dir, changing_record(13, 2)).step == 10
    assert "steps 4-5 run again: the same records, other bytes" in caplog.text
    assert "Rounding may differ" in caplog.text


def test_a_loss_that_differs_is_a_loud_warning(run_dir, caplog):
    loop(run_dir, crash_at=6)
    loop(run_dir, each=lambda run: run.step == 5 and run.log(loss=-1.0))
    assert "THIS RESUME IS NOT EXACT. Step 5" in caplog.text
    assert "identical" not in caplog.text


def test_losses_are_not_compared_under_other_settings(run_dir, caplog):
    loop(run_dir, crash_at=6, settings={"rate": 1})
    loop(run_dir, each=lambda run: run.log(loss=-1.0), settings={"rate": 2}, allow_change=["rate"])
    assert "steps 4-5 run again: the same batches (losses not compared" in caplog.text
    assert "NOT EXACT" not in caplog.text


def test_a_resume_reads_only_the_end_of_the_history(run_dir, monkeypatch):
    monkeypatch.setattr(journal, "_STEPS_PER_FILE", 10)
    options = {"every_epochs": None, "every_steps": 45, "steps": 60}
    loop(run_dir, make_stream(epochs=None), crash_at=53, **options)
    read, opened = files.read, []
    monkeypatch.setattr(files, "read", lambda path: opened.append(path.name) or read(path))
    loop(run_dir, make_stream(epochs=None), **options)
    assert {name for name in opened if name.endswith(".jsonl")} == {"40.jsonl", "50.jsonl"}
    assert [row["step"] for row in history(run_dir)] == list(range(1, 61))


def count_of(state):
    return {"loss": state["count"]}


def evaluations(run):
    return {row["step"]: row["eval"]["loss"] for row in history(run) if "eval" in row}


@pytest.mark.parametrize("dies_at", [3, 9])
def test_an_evaluation_that_died_is_owed_and_runs_once(run_dir, dies_at):
    def dying(state):
        if state["count"] == dies_at:
            raise Crash
        return count_of(state)

    loop(run_dir, evaluate=dying, crash_at=-1)
    assert steps(run_dir)[-1] == dies_at
    loop(run_dir, evaluate=count_of, crash_at=dies_at + 1)
    loop(run_dir, evaluate=count_of)
    assert evaluations(run_dir) == {3: 3, 6: 6, 9: 9}
    assert [line["step"] for line in lines(run_dir, "history") if "eval" in line] == [3, 6, 9]


def test_evaluation_keeps_its_own_cadence_and_superseded_ones_are_gone(run_dir):
    loop(run_dir, evaluate=count_of, eval_every_steps=5, crash_at=6)
    loop(run_dir, evaluate=count_of, eval_every_steps=4)
    assert evaluations(run_dir) == {4: 4, 8: 8, 9: 9}
    assert steps(run_dir) == [6, 9]


def test_a_stop_is_heard_between_evaluation_batches(run_dir):
    read = []

    def evaluate(state):
        for batch in run.batches(make_stream(400, epochs=1)):
            read.append(batch)
            signal.raise_signal(signal.SIGTERM)
        return count_of(state)

    run = jr.Run(run_dir, {"count": 0}, make_stream(), evaluate=evaluate, eval_every_steps=2)
    with pytest.raises(jr.Preempted), run:
        [run.state.update(count=run.step) for _ in run]
    assert (len(read), steps(run_dir), evaluations(run_dir)) == (1, [2], {})
