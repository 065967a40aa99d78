"""A checkpoint is believed only after it is checked."""

import errno
import json
import os
import shutil

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint import zarr_io
from jaxresume.errors import ReadFailed
from tests.support.loops import loop
from tests.support.runs import (
    assert_same_run,
    bits,
    flip_a_bit,
    history,
    largest_file,
    on_disk,
    saved_state,
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    loop(folder / "stopped", stop_at=7)
    return folder, bits(loop(folder / "baseline").state)


@pytest.fixture
def run(made, run_dir):
    """A run with checkpoints 6 and 7."""
    return shutil.copytree(made[0] / "stopped", run_dir)


HARM = {
    "flip": lambda file, rng: flip_a_bit(file, rng.random()),
    "truncate": lambda file, rng: os.truncate(file, rng.integers(file.stat().st_size)),
    "zero": lambda file, _: file.write_bytes(bytes(file.stat().st_size)),
    "delete": lambda file, _: file.unlink(),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 8))]
)
def test_no_damage_to_any_file_makes_a_resume_wrong(made, tmp_path, harm, seed):
    folder, expected = made
    rng, source = np.random.default_rng(seed), folder / "stopped"
    files = sorted(path for path in (source / "checkpoints/7").rglob("*") if path.is_file())
    files = [file for file in files if file.stat().st_size or harm == "delete"]
    noticed, chunks = [], np.split(saved_state(source, 7)["w"], 4)  # Each device writes one.
    for number, file in enumerate(files):
        run = shutil.copytree(source, tmp_path / str(number))
        HARM[harm](run / file.relative_to(source), rng)
        left = b"".join(data.read_bytes() for data in run.glob("checkpoints/7/state/**/d/*"))
        values_are_whole = all(chunk.tobytes() in left for chunk in chunks)
        assert bits(loop(run).state) == expected, file
        assert values_are_whole or (run / "damaged/7").exists(), file
        assert history(run) == history(folder / "baseline"), file
        noticed.append((run / "damaged/7").exists())
    # Beside the values, Orbax leaves indexes that no restore reads. A flip in those does no harm.
    unnoticed = [file for file, seen in zip(files, noticed, strict=True) if not seen]
    assert len(files) >= 10
    assert all(file.parent.name == "d" and harm in ("flip", "zero") for file in unnoticed)
    assert harm == "flip" or largest_file(source / "checkpoints/7") not in unnoticed


def test_a_flipped_bit_is_named_and_the_checkpoint_is_set_aside_whole(made, run, caplog):
    flip_a_bit(largest_file(run / "checkpoints/7"))
    content = sorted(file.read_bytes() for file in run.glob("checkpoints/7/**/d/*"))
    loop(run, stop_at=7)
    assert "Checkpoint 7 is damaged: the values of w do not match their digest" in caplog.text
    assert "step 7 run again: identical" in caplog.text
    assert sorted(file.read_bytes() for file in run.glob("damaged/7/**/d/*")) == content
    (run / "checkpoints/7/data/data.json").write_text('{"format": 1, "epoch": 0, "offset": 0}')
    loop(run)
    assert sorted(os.listdir(run / "damaged")) == ["7", "7.2"]
    assert_same_run(run, made[0] / "baseline")


def test_a_checkpoint_under_another_steps_name_or_mixed_from_two_is_damaged(made, run, caplog):
    shutil.copytree(run / "checkpoints/6", run / "checkpoints/8")
    shutil.copy(*(largest_file(run / f"checkpoints/{step}") for step in (6, 7)))
    assert bits(loop(run).state) == made[1]
    assert sorted(os.listdir(run / "damaged")) == ["7", "8"]
    assert "it holds step 6" in caplog.text


def test_with_no_sound_checkpoint_it_refuses_and_touches_nothing(run):
    for step in (6, 7):
        flip_a_bit(largest_file(run / f"checkpoints/{step}"))
    before = on_disk(run)
    with pytest.raises(jr.Refused, match=r"(?s)no sound one.*step 7.*step 6"):
        loop(run)
    assert on_disk(run) == before


def test_a_run_whose_checkpoints_are_gone_does_not_restart_from_zero(run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(jr.Refused, match="has had checkpoints"):
        loop(run)


def test_checkpoints_alone_are_enough_to_resume(made, run):
    shutil.rmtree(run / "attempts")
    (run / "run.json").unlink()
    assert bits(loop(run).state) == made[1]
    assert history(run) == history(made[0] / "baseline")[7:]


@pytest.mark.parametrize("name", ["attempt.json", "end.json", "history/0.jsonl", "../../run.json"])
def test_damage_to_the_record_of_an_attempt_does_not_cost_the_run(made, run, name):
    (run / "attempts/1" / name).write_bytes(b"\0\0\n\0")
    assert bits(loop(run).state) == made[1]


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, "Permission denied"),
        ValueError("UNAVAILABLE: CURL error: Couldn't connect to server"),
        ValueError("FAILED_PRECONDITION: Failed to read [OS error 5: EIO Input/output error]"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
        ImportError("something that nobody foresaw"),
    ],
)
def test_a_failed_read_is_not_damage(made, run, monkeypatch, error):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr(zarr_io.ts, "open", failing)
    before = on_disk(run)
    with pytest.raises(ReadFailed, match="no sign of damage"):
        loop(run)
    assert on_disk(run) == before


@pytest.mark.parametrize(
    "name", ["checkpoints/7/manifest.json", "run.json", "attempts/1/attempt.json"]
)
def test_a_newer_format_is_refused_by_name(run, name):
    file = run / name
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 2}))
    before = on_disk(run)
    with pytest.raises(jr.Refused, match=f"{name} has format version 2"):
        loop(run)
    assert on_disk(run) == before
