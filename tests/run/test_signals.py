"""The signals that stop a run only where they would have killed it."""

import faulthandler
import os
import signal

import pytest

import jaxresume as jr
from tests.support.loops import loop
from tests.support.runs import ending, steps


@pytest.fixture
def handle():
    """Sets a signal's handler for one test."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def at_step_2(number):
    def each(run):
        if run.step == 2:
            signal.raise_signal(number)

    return each


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGXCPU, signal.SIGUSR2])
def test_a_signal_that_would_kill_saves_and_exits_75(run_dir, handle, number):
    handle(number, signal.SIG_DFL)
    with pytest.raises(jr.Preempted):
        loop(run_dir, each=at_step_2(number))
    assert (steps(run_dir), ending(run_dir, 1)["reason"]) == ([2], number.name)
    assert signal.getsignal(number) == signal.SIG_DFL


def test_a_signal_that_the_program_ignores_or_handles_is_left_to_it(tmp_path, handle):
    heard = []
    handle(signal.SIGHUP, signal.SIG_IGN)
    handle(signal.SIGUSR2, lambda *_: heard.append(True))
    assert loop(tmp_path / "a", each=at_step_2(signal.SIGHUP), steps=3).step == 3
    assert loop(tmp_path / "b", each=at_step_2(signal.SIGUSR2), steps=3).step == 3
    assert heard == [True]


def test_a_handler_that_python_cannot_see_is_left_alone_too(run_dir, tmp_path):
    with open(tmp_path / "stacks", "w") as stacks:
        faulthandler.register(signal.SIGUSR2, stacks, all_threads=False)
        try:
            assert loop(run_dir, each=at_step_2(signal.SIGUSR2), steps=3).step == 3
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert os.path.getsize(tmp_path / "stacks") > 0
