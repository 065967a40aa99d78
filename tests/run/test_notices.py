"""A preemption notice stops a run as SIGTERM does."""

import os
import signal
import threading
import time

import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.run.control.notices.file import NoticeFile
from jaxresume.run.control.notices.source import NoAnswer
from jaxresume.run.saving.timer import short_notice
from tests.support.configs import mlp_config
from tests.support.loops import loop, make_stream
from tests.support.runs import ending, history, steps


@pytest.fixture
def file(tmp_path):
    return tmp_path / "going"


def until_notice(run_dir, file, at_step):
    """Write the file in that step. The run has steps for a minute after it."""

    def each(run):
        if run.step == at_step:
            file.parent.mkdir(exist_ok=True)
            file.write_text("")
        if run.step >= at_step:
            time.sleep(0.02)

    stream = make_stream(epochs=1000)
    with pytest.raises(jr.Preempted) as stop:
        loop(run_dir, stream, each=each, notice=f"file:{file}", every_epochs=None)
    return stop.value


@pytest.mark.process
@pytest.mark.parametrize("which", ["not hangs", pytest.param("hangs", marks=pytest.mark.full)])
def test_the_clouds_against_their_mocks(processes, loopback_only, tmp_path, which):
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner", "-k", which]
    inner = processes.python(
        "-m", "pytest", "tests/run/cloud_notices.py", *options, prefix=loopback_only
    )
    assert inner.popen.wait(240) == 0, inner.out + inner.err


def test_a_file_stops_the_run_and_is_not_obeyed_twice(run_dir, tmp_path, file, caplog):
    stop = until_notice(run_dir, file, 2)
    first = ending(run_dir, 1)
    assert (stop.code, first["outcome"], first["reason"]) == (75, "preempted", "notice")
    assert steps(run_dir) == [first["step"]]
    assert "is left from" not in caplog.text

    until_notice(run_dir, file, first["step"] + 20)
    last = ending(run_dir, 2)["step"]
    assert last >= first["step"] + 20
    assert caplog.text.count("is left from an earlier time") == 1
    loop(tmp_path / "whole", make_stream(epochs=1000), steps=last, every_epochs=None)
    losses = [[row["loss"] for row in history(run)] for run in (run_dir, tmp_path / "whole")]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("age", "stops"), [(0, True), (3600, False), (-3600, False)])
def test_a_file_from_before_the_launch_counts_only_if_it_is_new(run_dir, file, caplog, age, stops):
    file.touch()
    os.utime(file, (time.time() - age,) * 2)
    if stops:
        with pytest.raises(jr.Preempted):
            loop(run_dir, notice=f"file:{file}", steps=2)
        assert (history(run_dir), ending(run_dir, 1)["reason"]) == ([], "notice")
        assert f"{file} has appeared" in caplog.text
    assert loop(run_dir, notice=f"file:{file}", steps=2).step == 2
    assert "is left from an earlier time" in caplog.text


def test_a_notice_ends_the_wait_for_the_first_batch(run_dir, file):
    never = threading.Event()

    def transform(record, *_):
        time.sleep(0.2)  # By now the run waits for this batch.
        file.touch()
        never.wait(60)
        return record

    before = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(jr.Preempted) as stop:
            loop(run_dir, make_stream(transform=transform), notice=f"file:{file}")
    finally:
        never.set()
    assert (stop.value.reason, run_dir.exists()) == ("notice", False)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_notice_outranks_the_sigterm_that_follows_it(run_dir, file, caplog):
    def each(_):
        file.touch()
        deadline = time.monotonic() + 60
        while "has appeared" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    loop(run_dir, each=each, stop_at=1, notice=f"file:{file}")
    assert ending(run_dir, 1)["reason"] == "notice"


def test_a_file_in_a_missing_folder_gives_a_warning_and_still_stops_the_run(run_dir, file, caplog):
    loop(run_dir, notice=f"file:{run_dir}/notice", steps=1)  # The run creates this folder.
    assert "does not exist" not in caplog.text

    until_notice(run_dir.parent / "other", file / "notice", at_step=1)
    assert caplog.text.count(f"notice file does not exist: {file}.") == 1


def test_a_file_that_cannot_be_looked_at_gives_a_warning(run_dir, file, caplog):
    file.touch()
    assert loop(run_dir, notice=f"file:{file}/inside", steps=1).step == 1
    assert caplog.text.count("may go unheard") == 1


@pytest.mark.parametrize("notice", ["gcp", "", "file:", "file:gs://bucket/x", "/tmp/x", True, 7])
def test_what_is_no_notice_is_refused(run_dir, tmp_path, notice):
    with pytest.raises(jr.Refused, match="notice must be gce, aws, azure, or file:PATH"):
        jr.Run(run_dir, {}, make_stream(), notice=notice)
    config = mlp_config(tmp_path)
    with pytest.raises(jr.Refused, match=r"train\.notice.* must be gce, aws, azure, or file:PATH"):
        load({**config, "train": {"steps": 1, "notice": notice}})


def test_a_stop_needs_time_for_the_steps_in_flight_and_for_a_running_save():
    assert short_notice(30, save=14, step=1) is None
    assert "needs up to 31s" in short_notice(30, save=15, step=1)
    assert "needs up to 33s" in short_notice(30, save=2, step=10)
    assert short_notice(120, save=15, step=10) is None
    assert "1s to hear it, then 3 steps of 10s, then 2s" in short_notice(30, save=2, step=10)
    assert "steps of" not in short_notice(30, save=15, step=0)


def test_a_folder_is_no_notice(tmp_path):
    with pytest.raises(NoAnswer, match="is a folder"):
        NoticeFile(str(tmp_path), lambda: 0.0).look()


def test_a_save_that_does_not_fit_is_warned_of_once_and_at_the_next_start(run_dir, file, caplog):
    def warnings():
        return caplog.text.count("longer than the notice allows")

    loop(run_dir, steps=2, every_steps=1, notice=f"file:{file}")
    assert warnings() == 0
    loop(run_dir, steps=6, every_steps=1, notice_time="1s")
    assert warnings() == 1
    loop(run_dir, crash_at=8, notice_time="1s")  # It saves nothing itself.
    assert warnings() == 2


def test_a_notice_ends_the_preparation_of_the_task_but_only_once(tmp_path, file):
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "def make(**_):\n"
        f"    if pathlib.Path({str(file)!r}).exists():\n"
        "        raise LookupError('it was prepared')\n"
        f"    pathlib.Path({str(file)!r}).touch()\n"
        "    time.sleep(60)\n"
    )
    config = {**mlp_config(tmp_path), "task": {"name": f"{tmp_path}/slow.py:make"}}
    with pytest.raises(jr.Preempted) as stop:
        jr.train(config, [f"train.notice=file:{file}"])
    assert stop.value.reason == "notice"
    with pytest.raises(LookupError):
        jr.train(config, [f"train.notice=file:{file}"])
