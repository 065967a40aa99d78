"""Retention, durability and the lock."""

import gc
import os
import shutil
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import psutil
import pytest

import jaxresume as jr
from jaxresume.storage import files
from tests.support.loops import loop, make_state, make_stream
from tests.support.runs import history, lines, on_disk, saves, steps


def test_timed_saves_roll_over_and_milestones_stay(run_dir):
    options = {"every": "1ms", "keep_every_steps": 4, "keep_last": 1}
    loop(run_dir, stop_at=5, **options)
    loop(run_dir, **options)
    assert steps(run_dir) == [4, 8, 9]


def scoring(losses):
    return lambda state: {"loss": losses[int(state["count"]) - 1]}


def test_with_a_worsening_metric_the_best_and_the_newest_survive_a_resume(run_dir):
    evaluate = scoring([5, 1, 2, 3, 4, 5, 6, 7, 8])
    options = {"evaluate": evaluate, "eval_every_steps": 1, "keep_best": 1, "keep_last": 1}
    loop(run_dir, stop_at=4, **options)
    loop(run_dir, **options)
    assert steps(run_dir) == [2, 9]
    assert lines(run_dir, "saves")[1]["reasons"] == ["best"]


def test_a_best_score_that_a_resume_superseded_does_not_count(run_dir):
    options = {"eval_every_steps": 1, "keep_best": 1, "keep_last": 2}
    loop(run_dir, evaluate=scoring([5, 4, 3, 0]), crash_at=5, **options)
    (run_dir / "checkpoints/4/manifest.json").unlink()
    loop(run_dir, evaluate=scoring([0, 0, 0, 9, 2, 9, 9, 9, 9]), **options)
    assert steps(run_dir) == [5, 6, 9]


def test_a_metric_that_the_evaluation_lacks_is_named(run_dir):
    with pytest.raises(jr.Refused, match="gives only loss"):
        loop(run_dir, evaluate=scoring([1] * 9), keep_best=1, best_metric="accuracy")


def test_a_state_that_is_not_finite_never_displaces_a_good_one(run_dir, caplog):
    def poison(run):
        if run.step == 4:
            run.state["w"] *= jnp.nan

    loop(run_dir, every_steps=1, keep_last=1, each=poison, stop_at=6)
    loop(run_dir, every_steps=1, keep_last=1)
    assert steps(run_dir) == [3, 9]
    assert "nothing to fall back on" in caplog.text
    assert "Checkpoint 6 holds values that are not finite: w" in caplog.text
    assert history(run_dir)[-1]["loss"] is None


def test_folders_that_jaxresume_did_not_make_are_never_deleted(run_dir):
    loop(run_dir, stop_at=3)
    theirs = [
        "checkpoints/1",
        "checkpoints/007",
        "checkpoints/best",
        "checkpoints/x.saving",
        "mine",
    ]
    for name in [*theirs, "checkpoints/4.saving.orbax-checkpoint-tmp", "checkpoints/2.deleting"]:
        (run_dir / name).mkdir()
        (run_dir / name / "notes").write_text("mine")
    loop(run_dir)
    assert {str(file.parent.relative_to(run_dir)) for file in run_dir.rglob("notes")} == {*theirs}


def test_all_is_synced_before_the_commit_and_the_commit_before_the_prune(run_dir, monkeypatch):
    events = []
    fsync, rename = os.fsync, os.rename

    def synced(descriptor):
        fsync(descriptor)
        status = os.fstat(descriptor)
        events.append((status.st_ino, status.st_size))

    def renamed(source, target):
        if Path(target).name == "6" and not events.count("commit"):
            for path in (Path(source), *Path(source).rglob("*")):
                assert (path.stat().st_ino, path.stat().st_size) in events, path
            log = run_dir / "attempts/1/history/0.jsonl"
            durable = max(size for inode, size in set(events) if inode == log.stat().st_ino)
            assert b'{"step":6,' in log.read_bytes()[:durable]
            events[:] = ["commit"]
        if Path(target).name == "3.deleting":
            assert events[0] == "commit"
            assert events[1][0] == (run_dir / "checkpoints").stat().st_ino
        rename(source, target)

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(os, "rename", renamed)
    loop(run_dir, steps=6, keep_last=1)
    assert (events[0], steps(run_dir)) == ("commit", [6])


def test_a_second_writer_is_refused_and_told_who_holds_the_run(run_dir):
    def each(run):
        if run.step == 2:
            (run_dir / "checkpoints/99.saving").mkdir()
            with pytest.raises(jr.Refused, match=f"in use by process {os.getpid()} on"):
                loop(run_dir)
            assert (run_dir / "checkpoints/99.saving").exists()

    assert loop(run_dir, each=each).step == 9
    assert os.listdir(run_dir / "attempts") == ["1"]


def test_a_directory_that_cannot_be_made_fails_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(jr.SaveFailed, match="Not a directory"):
        jr.Run(tmp_path / "file/run", make_state, make_stream()).__enter__()


@pytest.mark.parametrize(
    ("at", "message"), [(1, "No such file"), (8, "deleted, moved or replaced")]
)
def test_a_vanished_directory_stops_the_run_and_is_not_made_anew(run_dir, at, message):
    def each(run):
        if run.step == at:
            shutil.move(run_dir, f"{run_dir}-moved")

    with pytest.raises(jr.SaveFailed, match=message):
        loop(run_dir, every_epochs=None, each=each)
    assert not run_dir.exists()


def test_too_little_space_is_warned_of_at_the_start(run_dir, monkeypatch, caplog):
    monkeypatch.setattr(files, "free_space", lambda _: 20_000)
    loop(run_dir, steps=1)
    assert "has 20.0 kB free, but needs space for 3 more checkpoints of 8.2 kB" in caplog.text


def test_a_copy_of_a_run_resumes_elsewhere_and_leaves_the_original_alone(tmp_path, run_dir):
    loop(run_dir, stop_at=4)
    before = on_disk(run_dir)
    assert len(loop(shutil.copytree(run_dir, tmp_path / "my é copy")).seen) == 5
    assert on_disk(run_dir) == before


@pytest.mark.full
def test_over_hundreds_of_saves_memory_threads_and_descriptors_level_off(run_dir):
    process, readings = psutil.Process(), []

    def each(run):
        if run.step in (61, 261):
            while saves(run_dir)[-1] < run.step - 1:
                time.sleep(0.01)
            gc.collect()
            readings.append(
                (process.memory_info().rss, threading.active_count(), process.num_fds())
            )

    def state():
        return {**make_state(), "w": jnp.ones(2**17)}

    loop(run_dir, make_stream(epochs=None), state=state, steps=261, every_steps=1, each=each)
    memory, threads, descriptors = (late - early for early, late in zip(*readings, strict=True))
    assert memory < 50e6  # One leaked copy for each save would be twice that.
    assert (threads <= 4, descriptors <= 6) == (True, True), readings


def test_milestones_outlast_the_setting_that_made_them(run_dir):
    loop(run_dir, keep_every_steps=2, stop_at=5)
    loop(run_dir)
    assert steps(run_dir) == [2, 4, 6, 9]
    loop(run_dir, keep_last=1)
    assert steps(run_dir) == [2, 4, 6, 9]


def test_a_checkpoint_whose_score_is_lost_stays(run_dir, caplog):
    options = {"evaluate": scoring([5, 1, *[9] * 7]), "eval_every_steps": 1, "keep_best": 1}
    loop(run_dir, stop_at=6, **options)
    shutil.rmtree(run_dir / "attempts/1/history")
    loop(run_dir, **options)
    assert 2 in steps(run_dir)
    assert "Checkpoint 2 may be the best and stays" in caplog.text
