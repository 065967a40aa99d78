"""When a run saves, stops and ends."""

import errno
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint import orbax_io
from jaxresume.run.durations import seconds
from jaxresume.run.saving.triggers import Moment, Triggers
from tests.support.loops import Crash, loop, make_state, make_stream, step
from tests.support.runs import ending, history, lines, saves, steps


@pytest.fixture
def gate(monkeypatch):
    """Saves do not start writing until it is set."""
    opened, begin = threading.Event(), orbax_io.begin_save

    def gated(*arguments):
        assert opened.wait(60)
        return begin(*arguments)

    monkeypatch.setattr(orbax_io, "begin_save", gated)
    return opened


def test_nothing_is_saved_at_step_zero_and_no_step_twice(run_dir):
    loop(run_dir, every_steps=2, stop_at=4)
    loop(run_dir, every_steps=2, stop_at=5)
    loop(run_dir, every_steps=2)
    assert saves(run_dir) == [2, 3, 4, 5, 6, 8, 9]
    assert lines(run_dir, "saves")[4]["reasons"] == ["steps", "epoch"]


def test_triggers_as_values():
    carried_over_two_epochs = Moment(5, epoch=1, next_epoch=3, last=False)
    assert Triggers(every_epochs=2).saves(carried_over_two_epochs) == ["epoch"]
    assert Triggers(every_epochs=4).saves(carried_over_two_epochs) == []
    assert Triggers(every_steps=1).saves(Moment(0, 0, 0, last=False)) == []
    assert [Triggers(every=60).timer_is_up(t) for t in (59.9, 60)] == [False, True]
    assert [Triggers().unprotected(t) for t in (599, 600)] == [False, True]
    assert not Triggers(every_steps=10**6).unprotected(601)


def test_durations():
    written = {"0.5s": 0.5, "10m": 600, "1h30m": 5400, "5 min": 300, "1 h 5 s": 3605, 7: 7}
    assert {text: seconds(text, "every") for text in written} == written
    for wrong in ("", "5", "0s", "-1s", "3 weeks", "1,5h", True, float("nan")):
        with pytest.raises(jr.Refused, match="every must be a duration"):
            seconds(wrong, "every")


def test_a_timed_save_waits_its_turn_without_holding_up_the_loop(run_dir, gate):
    def each(run):
        if run.step == 6:
            gate.set()
            while not saves(run_dir):
                time.sleep(0.01)
        time.sleep(0.2 if run.step == 6 else 0.002)

    loop(run_dir, every="1ms", every_epochs=None, each=each)
    assert saves(run_dir)[:2] == [1, 6]


def test_a_step_save_is_never_dropped_behind_a_slow_one(run_dir, gate):
    threading.Timer(0.5, gate.set).start()
    loop(run_dir, every_steps=1)
    assert saves(run_dir) == list(range(1, 10))


def test_a_save_commits_while_the_next_step_is_still_in_the_loops_body(run_dir):
    def each(run):
        deadline = time.monotonic() + 60
        while run.step == 4 and steps(run_dir) != [3]:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    assert loop(run_dir, each=each).step == 9


def test_sigusr1_saves_and_goes_on(run_dir):
    def each(run):
        if run.step == 2:
            signal.raise_signal(signal.SIGUSR1)

    loop(run_dir, every_epochs=None, each=each)
    assert saves(run_dir) == [2, 9]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_saves_and_exits_75_and_handlers_are_put_back(run_dir, number):
    watched = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    before = [signal.getsignal(each) for each in watched]
    with pytest.raises(SystemExit) as stop:
        loop(run_dir, each=lambda run: run.step == 2 and signal.raise_signal(number))
    assert (type(stop.value), stop.value.code, steps(run_dir)) == (jr.Preempted, 75, [2])
    assert ending(run_dir, 1)["outcome"] == "preempted"
    assert [signal.getsignal(each) for each in watched] == before


def test_a_deadline_that_has_passed_still_allows_one_step(run_dir):
    for expected in (1, 2):
        with pytest.raises(jr.Preempted):
            loop(run_dir, max_time=1e-6)
        assert steps(run_dir)[-1] == expected


def test_max_time_ignores_jumps_of_the_wall_clock(tmp_path, monkeypatch):
    def jump(clock, seconds):
        original = getattr(time, clock)
        monkeypatch.setattr(time, clock, lambda: original() + seconds)

    assert loop(tmp_path / "a", max_time="1h", each=lambda _: jump("time", 7200)).step == 9
    with pytest.raises(jr.Preempted, match="75"):
        loop(tmp_path / "b", max_time="1h", each=lambda _: jump("monotonic", 1500))
    assert steps(tmp_path / "b") == [3]


def test_a_break_saves_nothing_new_and_names_the_unsaved_steps(run_dir, caplog):
    with jr.Run(run_dir, make_state, make_stream()) as run:
        for batch in run:
            run.state, _ = step(run.state, batch)
            if run.step == 6:
                break
    assert steps(run_dir) == [3]
    assert [row["step"] for row in history(run_dir)] == [1, 2, 3, 4, 5]
    assert "steps 4-6 unsaved" in caplog.text


def test_an_exception_passes_through_once_the_pending_save_is_done(run_dir, gate):
    def each(run):
        if run.step == 4:
            threading.Timer(0.2, gate.set).start()
            raise Crash

    with pytest.raises(Crash):
        loop(run_dir, each=each)
    assert (steps(run_dir), ending(run_dir, 1)["outcome"]) == ([3], "failed")


def test_finish_ends_the_run_for_good(run_dir):
    assert loop(run_dir, each=lambda run: run.step == 4 and run.finish()).step == 4
    assert (loop(run_dir).seen, steps(run_dir)) == ([], [3, 4])


@pytest.mark.parametrize("donates", [True, False])
def test_a_loop_that_forgets_to_assign_the_state_saves_nothing(run_dir, donates):
    run = jr.Run(run_dir, make_state, make_stream(), every_steps=1)
    with pytest.raises(jr.Refused, match=r"run\.state = "), run:
        list(step(run.state, batch) if donates else None for batch in run)  # noqa: C400
    assert steps(run_dir) == []


def test_logged_values_survive_donation(run_dir):
    loop(run_dir, each=lambda run: run.log(count=run.state["count"], rate=0.5))
    expected = [{"count": n, "rate": 0.5} for n in range(1, 10)]
    assert [row["metrics"] for row in history(run_dir)] == expected


@pytest.mark.parametrize("logs", [True, False])
def test_the_loop_runs_ahead_of_the_device_but_only_by_two_steps(run_dir, logs):
    @jax.jit(donate_argnums=0)
    def slow(w):
        return jax.lax.fori_loop(0, 60, lambda _, w: jnp.tanh(w @ w), w)

    one = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    results, unfinished = [], []
    state, stream = jnp.eye(384), make_stream(40, epochs=1)
    with jr.Run(run_dir, state, stream, batch_sharding=one) as run:
        for _ in run:
            unfinished.append(sum(not result.is_ready() for result in results[:-1]))
            run.state = slow(run.state)
            results.append(jnp.copy(run.state))
            if logs:
                run.log(loss=results[-1].sum())
    assert max(unfinished) in (1, 2)


def fail_from(first_step, monkeypatch):
    begin = orbax_io.begin_save

    def failing(path, *arguments):
        if int(path.stem) >= first_step:
            raise OSError(errno.EIO, "Input/output error")
        return begin(path, *arguments)

    monkeypatch.setattr(orbax_io, "begin_save", failing)


def test_a_failed_save_stops_the_run_promptly_and_the_older_one_loads(run_dir, monkeypatch):
    fail_from(100, monkeypatch)
    options = {"every_steps": 50, "every_epochs": None, "steps": 149, "keep_last": 1}
    with pytest.raises(jr.SaveFailed, match=r"step 100.*Input/output error"):
        loop(run_dir, make_stream(epochs=None), each=lambda r: time.sleep(r.step > 100), **options)
    assert ending(run_dir, 1)["step"] <= 103
    monkeypatch.undo()
    assert len(loop(run_dir, make_stream(epochs=None), **options).seen) == 99


def test_a_failure_of_the_very_last_save_is_not_success(run_dir, monkeypatch):
    fail_from(9, monkeypatch)
    with pytest.raises(jr.SaveFailed):
        loop(run_dir)
    assert (steps(run_dir), ending(run_dir, 1)["outcome"]) == ([3, 6], "failed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_steps": 0}, "every_steps"),
        ({"keep_last": 0}, "keep_last"),
        ({"keep_best": 1}, "evaluation"),
        ({"best_metric": "f1"}, "best_mode"),
        ({"settings": {"activation": jnp.tanh}}, "activation"),
        ({"state": {"name": "text"}}, "no arrays"),
        ({"state": {}}, "no arrays"),
        ({"state": {"a.b": 1, "a": {"b": 2}}}, "one name"),
        ({"stream": make_stream(batch_size=6)}, "among 4 devices"),
        ({"stream": jr.Stream({"id": np.array([2**31])}, batch_size=4)}, "32 bits"),
        ({"stream": jr.Stream({"id": np.array(["a"])}, batch_size=4)}, "only numbers"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(run_dir, options, message):
    with pytest.raises(jr.Refused, match=message):
        loop(run_dir, **options)
    assert not run_dir.exists()
