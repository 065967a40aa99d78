"""Early stopping, TensorBoard and trackers, through crashes."""

import contextlib
import runpy
import sys
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import jaxresume as jr
from jaxresume.run import journal
from jaxresume.run.drift import Settings
from tests.support.loops import loop, make_stream
from tests.support.runs import ROOT, assert_same_run, history, steps

SCORES = [None, 5.0, 3.0, 4.0, 2.0, 2.5, 1.95, 6.0, 1.0, 0.5]


def scored(state):
    return {"loss": SCORES[int(state["count"])]}


PATIENT = {"evaluate": scored, "eval_every_steps": 1, "patience": 3, "min_delta": 0.1}


@pytest.mark.parametrize("stop", [{"stop_at": 5}, {"crash_at": 6}, {"crash_at": 7}, {"stop_at": 7}])
def test_patience_runs_out_at_the_same_step_wherever_the_stop_fell(run_dir, tmp_path, stop):
    options = {**PATIENT, "keep_best": 1, "keep_last": 1}
    assert loop(tmp_path / "baseline", **options).step == 7
    loop(run_dir, **options, **stop)
    assert loop(run_dir, **options).step == 7
    assert_same_run(run_dir, tmp_path / "baseline")
    assert steps(run_dir) == steps(tmp_path / "baseline") == [6, 7]
    assert loop(run_dir, **options).seen == []


def test_an_extended_run_loses_patience_when_a_longer_one_does(run_dir):
    options = {"evaluate": lambda _: {"loss": 1.0}, "eval_every_steps": 2, "patience": 2}
    loop(run_dir, steps=3, **options)
    assert loop(run_dir, **options).step == 6


def test_other_evaluation_data_starts_the_count_anew(run_dir):
    loop(run_dir, **PATIENT, settings=Settings({}, evaluation_data="a"), stop_at=7)
    assert loop(run_dir, **PATIENT, settings=Settings({}, evaluation_data="b")).step == 9


def test_patience_needs_its_metric(run_dir):
    with pytest.raises(jr.Refused, match="patience goes by an evaluation"):
        loop(run_dir, patience=2)
    with pytest.raises(jr.Refused, match="patience goes by 'accuracy'"):
        loop(run_dir, **PATIENT, best_metric="accuracy")


def scalars(run, tag):
    """Every event in the files, with no purging by the reader."""
    files = sorted(run.glob("tensorboard/events.*"))
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


@pytest.mark.parametrize("from_the_start", [True, False])
def test_tensorboard_has_each_step_once_after_crashes(run_dir, monkeypatch, from_the_start):
    monkeypatch.setattr(journal, "_STEPS_PER_FILE", 4)
    options = {"evaluate": lambda state: {"w": state["w"][0]}, "every_epochs": 3}
    for stop in ({"crash_at": 5}, {"crash_at": 17}, {"stop_at": 21}, {}):
        on = from_the_start or "crash_at" not in stop
        loop(run_dir, make_stream(epochs=9), tensorboard=on, **options, **stop)
    rows = history(run_dir)
    assert scalars(run_dir, "train/loss") == [(row["step"], row["loss"]) for row in rows]
    assert scalars(run_dir, "eval/w") == [(r["step"], r["eval"]["w"]) for r in rows[2::3]]
    assert min(rate for _, rate in scalars(run_dir, "speed/examples_per_second")) > 0


def test_the_wandb_example_keeps_one_run_with_each_step_once(run_dir, monkeypatch):
    ids, logged = [], {}
    session = SimpleNamespace(step=0)

    def log(values, step):
        assert step >= session.step
        session.step = step
        logged.setdefault(step, {}).update(values)

    def init(id, resume, **_):
        ids.append(id)
        session.step += bool(logged)  # A resumed run goes on after its last step.
        return contextlib.nullcontext(session)

    session.log = log
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    track = runpy.run_path(ROOT / "examples/wandb_tracker.py")["track"]
    loop(run_dir, tracker=track, evaluate=scored, crash_at=6)
    loop(run_dir, tracker=track, evaluate=scored)
    assert ids == [ids[0]] * 2
    assert [x["train/loss"] for x in logged.values()] == [row["loss"] for row in history(run_dir)]
    assert logged[9]["eval/loss"] == 0.5
