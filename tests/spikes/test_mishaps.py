"""What else may happen during a recovery: kills, lost files, a second fault, changes, requests."""

import collections
import contextlib
import itertools
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import jaxresume as jr
from jaxresume.run.directory import inbox
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.inbox import Inbox
from jaxresume.tools import requests
from jaxresume.tools.fork import fork
from jaxresume.tools.status import status
from tests.support import spikes
from tests.support.runs import assert_same_run, bits, flip_a_bit, steps
from tests.support.spikes import POLICY, loop, outcomes, stream, without

SKIPPED = [(20, "skipped", [17, 22])]
full = pytest.mark.full


def visits():
    """A function that tells how often the run has now made its current step."""
    counts = collections.defaultdict(lambda: itertools.count(1))
    return lambda run: next(counts[run.step])


def stop_in_second_pass(step):
    visit = visits()
    return lambda run: (run.step, visit(run)) == (step, 2) and signal.raise_signal(signal.SIGTERM)


@full
def test_a_kill_before_any_rename_changes_nothing(run_dir, tmp_path, monkeypatch, caplog):
    """A rename is how each file and each checkpoint comes or goes. A copy stands for the kill."""
    copies, copying = [], threading.Lock()

    def after_a_copy(rename):
        def copy_and_rename(source, target, **options):
            with copying:
                if str(run_dir) in str(target) and (run_dir / "recoveries").exists():
                    copies.append(tmp_path / f"copy-{len(copies)}")
                    with contextlib.suppress(shutil.Error):  # A draft's files come and go.
                        shutil.copytree(run_dir, copies[-1])
                return rename(source, target, **options)

        return copy_and_rename

    options = {"every_steps": 9, "keep_last": 1, "strict": True, "steps": 20}
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        loop(run_dir, stream([20]), **options)
    assert len(copies) > 25
    for copy in copies:
        loop(copy, stream([20]), **options)
        assert_same_run(copy, run_dir)
        assert outcomes(copy) == SKIPPED
        assert status(copy).recoveries[0].records == list(range(64, 88))
    assert "No sound checkpoint" not in caplog.text


@pytest.mark.parametrize("lose", [flip_a_bit, pytest.param(os.remove, marks=full)])
def test_a_lost_file_of_recoveries_costs_no_checkpoint(run_dir, lose):
    loop(run_dir, stream([20]), keep_every_steps=25, steps=30)
    shutil.rmtree(run_dir / "checkpoints/16", ignore_errors=True)
    shutil.rmtree(run_dir / "checkpoints/1")
    lose(run_dir / "recoveries/3.json")
    assert bits(loop(run_dir, stream([20])).state) == without(range(17, 23))
    assert status(run_dir).attempts[-1].from_step == 30
    assert outcomes(run_dir) == SKIPPED


@full
def test_a_fork_does_not_go_on_without_its_gaps(run_dir, tmp_path):
    loop(run_dir, stream([20]), keep_every_steps=15)
    fork(run_dir, tmp_path / "fork", 15)
    flip_a_bit(*(tmp_path / "fork/recoveries").iterdir())
    with pytest.raises(jr.Refused, match="not known which batches this run leaves out"):
        loop(tmp_path / "fork", stream([20]))


@full
def test_a_fork_of_a_step_that_is_about_to_be_undone_leaves_out_the_rest(run_dir, tmp_path):
    with pytest.raises(jr.Preempted):
        loop(run_dir, stream([20]), every_steps=18, each=stop_in_second_pass(20))
    assert (outcomes(run_dir), steps(run_dir)[-1]) == (SKIPPED, 18)
    fork(run_dir, tmp_path / "fork", 18)
    assert bits(loop(tmp_path / "fork", stream([20])).state) == without(range(19, 23))
    assert outcomes(tmp_path / "fork") == [(20, "skipped", [19, 22])]


@full
@pytest.mark.parametrize("wrong_pass", [1, 2])
def test_a_silent_fault_in_either_pass_is_not_kept(run_dir, wrong_pass):
    visit = visits()

    def each(run):
        if (run.step, visit(run)) == (10, wrong_pass):
            run.state = {**run.state, "w": run.state["w"] + 0.5}

    assert bits(loop(run_dir, stream([20]), each=each).state) == without(range(17, 23))
    assert outcomes(run_dir) == [(20, "machine fault", None), *SKIPPED]
    assert status(run_dir).recoveries[0].first_difference == 11


@full
def test_the_records_are_named_after_a_fault_on_the_way_to_the_gap(run_dir):
    with pytest.raises(jr.Preempted):
        loop(run_dir, stream([20]), each=stop_in_second_pass(20))
    shutil.rmtree(run_dir / "checkpoints/16")
    assert bits(loop(run_dir, stream([20]), faults=[14]).state) == without(range(17, 23))
    assert outcomes(run_dir) == [*SKIPPED, (14, "machine fault", None)]
    assert status(run_dir).recoveries[0].records == list(range(64, 88))


@pytest.mark.parametrize(
    ("change", "then"),
    [({"threshold": 1e4}, []), pytest.param({"window": 11}, SKIPPED, marks=full)],
)
def test_a_new_rule_during_a_check_is_no_fault_of_the_machine(run_dir, caplog, change, then):
    policy = POLICY | {"limit": 1}
    loop(run_dir, stream([20]), on_spike=policy, events={24: "SIGTERM"})
    loop(run_dir, stream([20]), on_spike=policy | change, steps=22)
    assert outcomes(run_dir) == [(20, "abandoned", None), *then]
    assert "MACHINE FAULT" not in caplog.text


@full
@pytest.mark.parametrize("saving", [{}, {"every_steps": 1}], ids=str)
def test_a_lower_threshold_does_not_judge_the_steps_before_it(run_dir, saving):
    def data():
        columns = spikes.columns([12], poison=5.0)
        columns["harm"][[48, 112]] = -5, 50  # The loss is back at step 13, and jumps at step 29.
        return jr.Stream(columns, batch_size=4, epochs=1, shuffle=False)

    loop(run_dir, data(), on_spike=POLICY | {"threshold": 1e4}, events={27: "SIGTERM"}, **saving)
    loop(run_dir, data(), **saving)
    assert outcomes(run_dir) == [(29, "skipped", [28, 31])]


@full
def test_an_edit_without_consent_does_not_undo_the_steps_before_it(run_dir):
    def edited(state, batch):
        return spikes.step(jax.tree.map(jnp.tanh, state), batch)

    data = stream([20], poison=jnp.inf)
    loop(run_dir, data, train_step=spikes.step, events={18: "SIGTERM"})
    loop(run_dir, data, train_step=edited)
    assert outcomes(run_dir) == [(20, "skipped", [19, 22])]
    assert min(attempt.from_step for attempt in status(run_dir).attempts[1:]) == 18


@full
def test_a_stop_while_steps_past_the_spike_are_under_way(run_dir, monkeypatch, caplog):
    @jax.jit
    def slow(x):
        return jax.lax.fori_loop(0, 3000, lambda _, y: jnp.sin(y), jnp.tile(x, 100))[0]

    def each(run):
        if run.step == 20:
            run.log(late=slow(run.state["w"]))
        elif run.step == 21:
            monkeypatch.setattr("jaxresume.run.writer.RunWriter.is_asked_to_stop", lambda _: True)

    with pytest.raises(jr.Stopped):
        loop(run_dir, stream([20]), each=each)
    assert (status(run_dir).step, outcomes(run_dir)) == (20, [(20, "checking", None)])
    assert "damaged" not in caplog.text


@pytest.fixture
def deaf_at_first(monkeypatch):
    """The first attempt never polls for requests."""
    listen = Inbox._listen
    monkeypatch.setattr(Inbox, "_listen", lambda box: box._folder.parent.name == "1" or listen(box))


@full
def test_the_next_attempt_takes_over_a_request(run_dir, deaf_at_first):
    visit = visits()

    def each(run):
        if visit(run) > 1:
            time.sleep(0.3)
        elif run.step == 19:
            inbox.send(RunDirectory(run_dir), 1, "stop")

    with pytest.raises(jr.Stopped):
        loop(run_dir, stream([20]), each=each)


@full
@pytest.mark.parametrize("ask", [requests.save, requests.stop])
def test_a_request_that_is_waited_for_is_answered_by_the_next_attempt(run_dir, deaf_at_first, ask):
    answers = []

    def each(run):
        if run.step == 20 and not answers:
            answers.append(pool.submit(ask, run_dir, timeout=60))
            while not list(run_dir.glob("attempts/1/requests/*.json")):
                time.sleep(0.01)
        elif answers and not answers[0].done():
            time.sleep(0.3)

    with ThreadPoolExecutor(1) as pool, contextlib.suppress(jr.Stopped):
        loop(run_dir, stream([20]), each=each)
    answer = answers[0].result()
    assert (answer.attempt, answer.outcome) == (2, "stopped" if ask is requests.stop else None)
