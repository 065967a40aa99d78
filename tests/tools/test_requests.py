import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxresume as jr
from jaxresume.errors import Error, Stopped
from jaxresume.run.directory import inbox
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage.lock import Lock
from jaxresume.tools.requests import Answer, save, stop
from jaxresume.tools.status import status
from tests.support.bucket import until
from tests.support.loops import loop, make_state, make_stream
from tests.support.runs import assert_same_run, ending, lines, on_disk, saves, steps
from tests.tools.live import beside_a_run


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("jaxresume.storage.disk.Disk.poll_seconds", 0.01)


def heard(run):
    return run._entered._context.writer.inbox


def test_save_and_stop_name_their_steps_and_the_resume_is_exact(run_dir, tmp_path):
    def ask():
        first = save(run_dir)
        assert steps(run_dir) == [first.step]
        assert status(run_dir).state == status(run_dir).outcome == "alive"
        return first, save(run_dir), stop(run_dir), status(run_dir)

    (first, second, last, after), exit = beside_a_run(run_dir, ask)
    assert exit.code == 3
    assert not isinstance(exit, jr.Preempted)
    assert saves(run_dir) == [first.step, second.step, last.step]
    assert [x["reasons"] for x in lines(run_dir, "saves")] == [["request"], ["request"], ["stop"]]
    assert (after.state, after.outcome, after.step) == ("stopped", "stopped", last.step)
    for directory in (run_dir, tmp_path / "baseline"):
        loop(directory, make_stream(epochs=None), steps=last.step + 3, every_epochs=None)
    assert_same_run(run_dir, tmp_path / "baseline")
    assert "jaxresume-inbox" not in [thread.name for thread in threading.enumerate()]


def test_a_request_that_came_too_late_does_not_reach_the_next_launch(run_dir):
    loop(run_dir, stop_at=2)
    inbox.send(RunDirectory(run_dir), 1, "stop")

    def each(run):  # Once this is heard, the inbox has been looked at.
        if run.step == 3:
            assert save(run_dir, wait=False) == Answer(2, None)
            until(lambda: heard(run).wants_save)

    assert loop(run_dir, each=each).step == 9
    assert ending(run_dir, 2)["outcome"] == "finished"


def test_a_request_outranks_a_signal(run_dir):
    def each(run):
        stop(run_dir, wait=False)
        until(lambda: heard(run).wants_stop)
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped):
        loop(run_dir, each=each)
    assert steps(run_dir) == [1]


@pytest.mark.parametrize("ask", [save, stop])
def test_a_run_that_is_not_alive_is_refused_and_untouched(run_dir, ask):
    with pytest.raises(jr.Refused, match="There is no run"):
        ask(run_dir)
    loop(run_dir, stop_at=1)
    before = on_disk(run_dir)
    with pytest.raises(jr.Refused, match="is not alive"):
        ask(run_dir)
    with pytest.raises(jr.Refused, match="must be a duration"):
        ask(run_dir, timeout="soon")
    assert on_disk(run_dir) == before


def test_a_launch_that_is_restoring_is_not_taken_for_the_killed_attempt(run_dir):
    loop(run_dir, stop_at=1)
    (run_dir / "attempts/1/end.json").unlink()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(Lock(RunDirectory(run_dir).path).release)
        assert (status(run_dir).state, status(run_dir).outcome) == ("alive", "killed")
        with pytest.raises(Error, match="still starting, and was not asked"):
            stop(run_dir, timeout=0.05)
    assert not list(run_dir.glob("attempts/*/requests/*.json"))


@pytest.mark.parametrize("ask", [save, stop])
def test_no_answer_is_a_failure(run_dir, ask):
    with ThreadPoolExecutor(1) as pool:
        with jr.Run(run_dir, make_state, make_stream()):
            with pytest.raises(Error, match=r"No answer in 0\.05s") as late:
                ask(run_dir, timeout=0.05)
            asked = pool.submit(ask, run_dir)
            until(lambda: len(list(run_dir.glob("attempts/1/requests/*.json"))) == 2)
        with pytest.raises(Error, match=r"ended before it answered .*left.*no checkpoint"):
            asked.result()
    assert late.value.exit_code == 1


def test_a_run_that_finishes_first_says_so(run_dir):
    def each(run):
        if run.step == 9:
            asked.append(pool.submit(stop, run_dir))
            until(lambda: heard(run).wants_stop)

    asked = []
    with ThreadPoolExecutor(1) as pool:
        loop(run_dir, each=each)
    assert asked[0].result() == Answer(1, 9, "finished")


def test_what_is_no_request_is_ignored_with_a_warning(run_dir, monkeypatch):
    warnings = []
    monkeypatch.setattr(inbox.log, "warning", warnings.append)
    contents = ["{", '{"format": 9, "action": "stop"}', '{"format": 1, "action": "dance"}']

    def each(run):
        if run.step == 1:
            for name, content in enumerate(contents):
                (run_dir / "draft").write_text(content)
                (run_dir / "draft").rename(run_dir / f"attempts/1/requests/{name}.json")
            until(lambda: len(warnings) == 3)

    assert loop(run_dir, each=each).step == 9
    for warning, cause in zip(warnings, ["damaged", "version 9", "not save or stop"], strict=True):
        assert cause in warning


@pytest.mark.process
def test_the_commands_stop_a_trainer_with_exit_3(train, processes, run_dir):
    endless = ("train.epochs=100000", "checkpoint={every_steps: null, every_epochs: null}")
    trainer = train(*endless, faults=[["step", None, 0.05]])
    trainer.until(lambda: lines(run_dir, "history"))
    said = processes.jaxresume("save", run_dir).ends(0).out
    assert said == f"saved step {saves(run_dir)[0]}\n"
    answer = json.loads(processes.jaxresume("stop", run_dir, "--json").ends(0).out)
    assert "Traceback" not in trainer.ends(3).err
    assert answer == {"attempt": 1, "step": steps(run_dir)[-1], "outcome": "stopped"}
    assert processes.jaxresume("stop", run_dir).ends(2).err.count("\n") == 1
