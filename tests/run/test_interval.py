"""`every="auto"`: the interval, what it is chosen from, and how `status` shows it."""

import dataclasses
import json
import math
import random
import time
from types import SimpleNamespace

import pytest

import jaxresume as jr
from jaxresume.cli import tables
from jaxresume.config.load import load
from jaxresume.run.directory import lives
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.saving import timer
from jaxresume.run.saving.costs import CostMeter, SaveTimes
from jaxresume.run.saving.interval import RECENT_LIVES, Interval, Life, SaveCost, best_interval
from jaxresume.run.saving.triggers import Triggers
from jaxresume.tools.status import status
from tests.support.configs import mlp_config
from tests.support.loops import loop, make_stream
from tests.support.runs import lines

COST = SaveCost(lost=1.0, duration=5.0)


def test_no_other_interval_loses_much_less():
    chance = random.Random(0)
    drawn = [Life(chance.expovariate(1 / 3600), chance.random() < 0.5) for _ in range(20_000)]

    def lost(every):
        return sum(
            x.seconds // every * COST.lost + x.lost_work * (x.seconds % every) for x in drawn
        )

    usual = [Life(3600, lost_work=number % 2 == 0) for number in range(RECENT_LIVES)]
    chosen = best_interval(COST, usual).seconds
    assert lost(chosen) < 1.01 * min(lost(every) for every in range(20, 500, 20))


def test_a_life_that_ended_with_a_save_only_adds_its_time():
    def seconds(*lives):
        return best_interval(COST, lives).seconds

    killed, saved = Life(600, lost_work=True), Life(600)
    assert seconds(killed, saved) == seconds(Life(1200, lost_work=True))
    assert seconds(killed, killed) < seconds(killed, saved) < seconds(saved, saved)
    assert seconds(*[killed] * 1000, *[saved] * RECENT_LIVES) == seconds(*[saved] * RECENT_LIVES)


def test_the_interval_is_never_shorter_than_a_save():
    chosen = best_interval(SaveCost(0.1, 40.0), [Life(0, lost_work=True)] * 20)
    assert chosen.seconds == 40
    assert chosen.why.startswith("a save takes that long")


def measure(meter, steps):
    """Each step is its seconds, whether a save ran beside it, and the save that ended in it."""
    now, latest = 0.0, None
    for step in steps:
        if step == "evaluation":
            now += 50
            meter.leave_out_this_step()
            continue
        now, latest = now + step[0], step[2] or latest
        meter.after_step(now, step[1], latest)
    return meter.cost


ALONE = [(1.0, False, None)] * 6


def slow_save():
    """A pause of 0.2 s, and three steps that take 0.5 s more. One of them shows late."""
    return [(1.7, True, None), (1.5, True, SaveTimes(0.2, 3.0)), (1.5, False, None)]


def test_a_save_costs_its_pause_and_what_the_steps_beside_it_lose():
    compiling = [(0, False, None), (30, False, None)]
    cost = measure(CostMeter(), [*compiling, *ALONE, "evaluation", *ALONE, *slow_save(), *ALONE])
    assert dataclasses.astuple(cost) == pytest.approx((1.7, 3.2))


def test_a_save_before_the_pace_is_known_is_measured_once_it_is():
    early = [*ALONE[:2], *slow_save(), *ALONE[:2]]
    assert measure(CostMeter(), early).lost == pytest.approx(3.2)
    assert measure(CostMeter(), [*early, *ALONE]).lost == pytest.approx(1.7)


def test_waiting_for_the_steps_in_flight_costs_nothing():
    save = [(3.1, True, SaveTimes(2.1, 0.5)), (0, False, None), (0, False, None)]
    assert measure(CostMeter(), [*ALONE, *save, *ALONE]).lost == pytest.approx(0.1)


def test_a_save_beside_an_evaluation_does_not_change_what_was_measured():
    steps = [*ALONE, *slow_save(), *ALONE, "evaluation", *slow_save(), *ALONE]
    assert measure(CostMeter(), steps).lost == pytest.approx(1.7)


def test_saves_with_no_step_between_them_are_measured_too():
    saves = [(1.5, True, SaveTimes(0.1, 1.0)) for _ in range(6)]
    assert measure(CostMeter(), [*ALONE, *saves]).lost == pytest.approx(0.5)
    assert measure(CostMeter(), saves).lost == pytest.approx(1.1)


def test_a_cost_that_was_measured_too_low_does_not_keep_the_run_saving_all_the_time(monkeypatch):
    """The first steps are slow, so the first save seems free. In truth it costs 1.5 s."""
    clock, writer = [0.0], SimpleNamespace(last_save=None)
    saver = SimpleNamespace(begun_at=0.0, busy=False)
    context = SimpleNamespace(
        directory=None, facts=SimpleNamespace(attempt=1), saver=saver, writer=writer
    )
    options = SimpleNamespace(triggers=Triggers(every="auto"), notice_time=None)
    monkeypatch.setattr(timer, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(lives, "earlier_lives", lambda *_: [])
    monkeypatch.setattr(lives, "earlier_cost", lambda *_: None)
    chosen = []
    monkeypatch.setattr(lives, "write_interval", lambda *each: chosen.append(each[-1]))
    saves, clockwork = 0, timer.SaveTimer(options, context)
    for step in range(250):
        clock[0] += 0.65 if saver.busy or step < 8 else 0.4
        if saver.busy and clock[0] - saver.begun_at >= 3.8:
            saver.busy, writer.last_save = False, SaveTimes(0.03, 3.8)
        clockwork.after_step()
        clockwork._wait_for_chore()
        if not saver.busy and clockwork.is_up(clock[0]):
            saver.busy, saver.begun_at, saves = True, clock[0], saves + 1
    assert chosen[-1].save_cost == pytest.approx(1.5, rel=0.2)
    assert saves < 10


def test_only_endings_with_unsaved_steps_count_as_losses(run_dir):
    options = {"stream": make_stream(epochs=9), "every_epochs": None}
    loop(run_dir, stop_at=2, **options)
    loop(run_dir, crash_at=5, **options)
    loop(run_dir, stop_at=4, **options)
    (run_dir / "attempts/3/end.json").unlink()  # as after a kill
    loop(run_dir, crash_at=5, **options)  # before it has made a step
    found = lives.earlier_lives(RunDirectory(run_dir), before=5)
    assert [life.lost_work for life in found] == [False, True, True]
    assert all(0 < life.seconds < 240 for life in found)


def test_a_run_saves_early_then_by_its_costs_and_status_says_why(run_dir, monkeypatch):
    ahead, monotonic = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + ahead[0])

    def each(run):
        ahead[0] += 4 * (run.step == 3)
        time.sleep(0.01)
        chosen = run.step > 3 and lives.read_interval(RunDirectory(run_dir), 1)
        if chosen and chosen.save_cost:
            run.finish()

    loop(run_dir, make_stream(epochs=2000), each=each, every="auto", every_epochs=None)
    assert lines(run_dir, "saves")[0]["reasons"] == ["time"]
    now = status(run_dir)
    chosen = now.interval
    assert now.step < 6000
    assert 0 < chosen.save_cost <= chosen.save_seconds
    best = math.sqrt(2 * chosen.save_cost * chosen.seconds_between_losses)
    assert chosen.seconds == pytest.approx(max(best, chosen.save_seconds))
    (line,) = (line for line in tables.status(now) if line.startswith("interval"))
    assert "(auto)" in line
    assert "0 of 1 attempt lost work" in line


STORED = {
    "format": 1,
    "seconds": 60.0,
    "why": "a save costs 0.5s",
    "auto": True,
    "save_cost": 0.5,
    "save_seconds": 2.0,
    "seconds_between_losses": 3600.0,
}


def test_a_resume_starts_from_the_stored_cost_and_counts_the_lost_life(run_dir):
    loop(run_dir, crash_at=3, every="auto")
    (run_dir / "attempts/1/interval.json").write_text(json.dumps(STORED))
    assert status(run_dir).interval == Interval(*list(STORED.values())[1:])
    loop(run_dir, crash_at=3, every="auto")
    chosen = status(run_dir).interval
    assert (chosen.save_cost, chosen.save_seconds) == (0.5, 2.0)
    assert "1 of 2 attempts lost work" in chosen.why


@pytest.mark.parametrize("change", [{"save_cost": -1}, {"seconds": "6"}, {"why": 0}, {"format": 0}])
def test_a_damaged_record_is_done_without(run_dir, caplog, change):
    (run_dir / "attempts/1").mkdir(parents=True)
    (run_dir / "attempts/1/interval.json").write_text(json.dumps(STORED | change))
    assert lives.read_interval(RunDirectory(run_dir), 1) is None
    assert "interval.json is damaged" in caplog.text


def test_a_fixed_interval_stores_nothing(run_dir):
    loop(run_dir, steps=2, every="5m")
    assert not (run_dir / "attempts/1/interval.json").exists()


def test_status_shows_the_fixed_interval_of_a_config(tmp_path, run_dir):
    jr.train(mlp_config(tmp_path), [f"run_dir={run_dir}", "train.steps=1", "checkpoint.every=5m"])
    assert status(run_dir).interval == Interval(300, "checkpoint.every says so", auto=False)


def test_the_config_takes_auto_and_names_it_among_the_choices(tmp_path):
    config = mlp_config(tmp_path)
    assert load(config, ["checkpoint.every=auto"]).checkpoint.every == "auto"
    with pytest.raises(jr.Refused, match="10m or 1h30m, or auto"):
        load(config, ["checkpoint.every=automatic"])
