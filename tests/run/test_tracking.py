"""Early stopping, TensorBoard and trackers, through crashes."""

import runpy
import sys
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import jaxresume as jr
from jaxresume.run.directory import journal
from jaxresume.run.resume.drift import Settings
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
    with pytest.raises(jr.Refused, match="patience needs an evaluation"):
        loop(run_dir, patience=2)
    with pytest.raises(jr.Refused, match="patience needs the metric 'accuracy'"):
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


def test_the_wandb_example_asks_once_where_a_resumed_run_goes_on(run_dir, monkeypatch):
    """Offline, the real client starts each launch at step 0. hosts/test_wandb.py runs that."""
    logged, asked = [], []

    class Session:
        @property
        def step(self):
            asked.append(True)
            return max(logged, default=-1) + 1

        def log(self, values, step):
            logged.extend([step] * ("train/loss" in values))

        def finish(self, exit_code):
            pass

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: Session()))
    track = runpy.run_path(ROOT / "examples/wandb_tracker.py")["track"]
    loop(run_dir, tracker=track, crash_at=6)
    loop(run_dir, tracker=track)
    assert (logged, len(asked)) == (list(range(1, 10)), 2)


def test_speeds_and_tensorboard_go_by_a_clock_that_cannot_jump(run_dir, monkeypatch):
    """Each step takes 12 seconds, while the wall clock runs backwards."""
    clock, wall, told, written = time.monotonic, time.time, [], []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 12 * len(written))
    monkeypatch.setattr(time, "time", lambda: wall() - 3600 * len(written))
    added, add = [], journal.JournalWriter.add
    monkeypatch.setattr(journal.JournalWriter, "add", lambda *x: (added.append(x[1]), add(*x)))

    def each(_):
        written.append(sum("values" in line for line in added))

    stream = make_stream(32, epochs=1)
    loop(run_dir, stream, each=each, on_step=told.append, tensorboard=True)
    assert told[-1].examples_per_second == pytest.approx(4 / 12, rel=0.2)
    assert written[-1] > 2


def test_speeds_are_measured_from_the_real_end_of_the_first_step(run_dir):
    """If two steps were reported together, the speed would be thousands of steps a second."""

    @jax.jit
    def slow(w):
        w = jax.lax.fori_loop(0, 100, lambda _, w: jnp.tanh(w @ w), w)
        return w, w.sum()

    told, one = [], jax.sharding.SingleDeviceSharding(jax.devices()[0])
    options = {"steps": 2, "batch_sharding": one, "on_step": lambda _: told.append(run.step)}
    with jr.Run(run_dir, jnp.eye(256), make_stream(), **options) as run:
        for _ in run:
            run.state, loss = slow(run.state)
            run.log(loss=loss)
    assert told == [1, 2]
