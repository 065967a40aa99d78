"""`compare`, `records` and `fork`."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.cli.main import app
from jaxresume.errors import Error
from jaxresume.storage import transfer
from jaxresume.tools.compare import compare
from jaxresume.tools.fork import fork
from jaxresume.tools.records import records
from tests.support.loops import loop, make_stream
from tests.support.runs import assert_same_run, flip_a_bit, history, largest_file, on_disk, steps

KEEP = {"every_steps": 2, "keep_last": None}


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_a_resumed_run_compares_as_identical_and_so_does_its_beginning(tmp_path):
    loop(tmp_path / "a")
    loop(tmp_path / "b", stop_at=4)
    found = compare(tmp_path / "a", tmp_path / "b")
    assert (found.identical, found.steps, found.compared, found.config) == (True, (9, 4), 4, {})
    loop(tmp_path / "b")
    assert command("compare", tmp_path / "a", tmp_path / "b").exit_code == 0


def test_compare_names_the_step_and_the_setting(tmp_path):
    loop(tmp_path / "a", settings={"rate": 1})
    loop(tmp_path / "b", settings={"rate": 2}, each=lambda r: r.step >= 5 and r.log(loss=0.5))
    done = command("compare", tmp_path / "a", tmp_path / "b", "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["config"], found["first_other_batch"]) == (
        1,
        {"rate": [1, 2]},
        None,
    )
    assert (found["first_difference"]["step"], found["first_difference"]["what"]) == (5, "loss")
    loop(tmp_path / "c", make_stream(seed=1))
    text = command("compare", tmp_path / "a", tmp_path / "c").stdout
    assert "first differ at step 1, in batch" in text
    assert "seed: 0 against 1" in text


def test_runs_with_no_step_in_common_are_not_called_identical(tmp_path):
    loop(tmp_path / "a", crash_at=1)
    with pytest.raises(jr.Refused, match="no step in common"):
        compare(tmp_path / "a", tmp_path / "a")


@pytest.mark.parametrize("tail", ["pad", "drop", "carry"])
def test_records_are_those_that_were_trained_on_also_after_a_new_batch_size(run_dir, tail):
    seen = loop(run_dir, make_stream(22, tail=tail), stop_at=3).seen
    larger = make_stream(22, tail=tail, batch_size=8)
    seen += loop(run_dir, larger, allow_change=["data.batch_size"]).seen
    assert [records(run_dir, step).records for step in range(1, len(seen) + 1)] == seen
    with pytest.raises(jr.Refused, match=f"it has steps 1 to {len(seen)}"):
        records(run_dir, len(seen) + 1)


def test_records_are_held_against_the_history(run_dir):
    loop(run_dir)
    file = run_dir / "attempts/1/attempt.json"
    file.write_text(file.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(Error, match="not those that the run noted"):
        records(run_dir, 1)


def test_records_show_text_only_from_the_data_that_the_run_read(tmp_path, run_dir, caplog):
    text = "".join(f"{number:07} " for number in range(41))
    (tmp_path / "a.txt").write_text(text)
    data = {"train": str(tmp_path / "a.txt"), "batch_size": 4, "sequence_length": 8}
    task = {"name": "gpt", "layers": 1, "heads": 1, "width": 8}
    jr.train({"run_dir": run_dir, "task": task, "data": data, "train": {"steps": 2}})
    rows = records(run_dir, 2).rows
    assert [row["text"] for row in rows] == [text[8 * row["record"] :][:9] for row in rows] != []
    assert f'"{rows[0]["text"]}"' in command("records", run_dir, "--step=2").stdout
    (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    (tmp_path / "a.txt").write_text(text[::-1])
    assert "text" not in records(run_dir, 2).rows[0]
    assert "not the data that this run read" in caplog.text
    assert records(run_dir, 2, [str(tmp_path / "b.txt")]).rows == rows
    with pytest.raises(jr.Refused, match="--data once"):
        records(run_dir, 2, [str(tmp_path / "b.txt"), "other.txt"])


def test_a_fork_goes_on_to_the_same_end_and_leaves_the_old_run_untouched(tmp_path, run_dir):
    options = {**KEEP, "evaluate": lambda state: {"w": state["w"][0]}}
    for stops in ({"stop_at": 1}, {"crash_at": 6}, {}):
        loop(run_dir, **options, **stops)
    before = on_disk(run_dir)
    assert command("fork", run_dir, tmp_path / "new", "--step=6").exit_code == 0
    assert history(tmp_path / "new") == history(run_dir)[:6]
    assert len(loop(tmp_path / "new", **options).seen) == 3
    assert_same_run(tmp_path / "new", run_dir)
    assert on_disk(run_dir) == before


def test_a_fork_takes_the_same_words_for_a_step_as_other_commands(tmp_path, run_dir):
    loop(run_dir, evaluate=lambda state: {"loss": abs(state["count"] - 7)}, **KEEP)
    for word, step in (("latest", 9), ("best", 6), ("max:loss", 3)):
        done = command("fork", run_dir, tmp_path / str(step), "--step", word, "--json")
        assert (json.loads(done.stdout)["step"], steps(tmp_path / str(step))) == (step, [step])


@pytest.mark.parametrize("tail", ["pad", "drop", "carry"])
@pytest.mark.parametrize("old_run_ends", [None, 4])
def test_skipped_batches_stay_skipped_through_resumes(tmp_path, run_dir, tail, old_run_ends):
    stream, new = make_stream(14, tail=tail, epochs=4), tmp_path / "new"
    every = loop(tmp_path / "baseline", stream).seen
    loop(run_dir, stream, stop_at=old_run_ends, **KEEP)
    fork(run_dir, new, 2, ["7:9", "3"])
    seen = loop(new, stream, stop_at=3, **KEEP).seen
    loop(new, stream, crash_at=5, every_epochs=None)
    run = loop(new, stream, **KEEP)
    assert seen + run.seen == every[3:6] + every[9:]
    assert run.last_step == len(every) - 4 == steps(new)[-1]
    assert records(new, 6).records == every[9]
    fork(new, tmp_path / "newer", 4, ["7"])
    assert loop(tmp_path / "newer", stream).seen == every[5:6] + every[9:10] + every[11:]


def test_a_fork_that_skips_the_rest_of_an_epoch_is_owed_its_evaluation(tmp_path, run_dir):
    options = {**KEEP, "evaluate": lambda state: {"w": state["w"][0]}}
    loop(run_dir, **options)
    fork(run_dir, tmp_path / "new", 2, ["3"])
    loop(tmp_path / "new", **options)
    assert [row["step"] for row in history(tmp_path / "new") if "eval" in row] == [2, 5, 8]


def test_an_infinite_setting_is_still_json(tmp_path):
    for name, clip in (("a", 1.0), ("b", float("inf"))):
        loop(tmp_path / name, settings={"clip": clip}, steps=1)
    out = command("compare", tmp_path / "a", tmp_path / "b", "--json").stdout
    assert json.loads(out)["config"] == {"clip": [1.0, "Infinity"]}


def test_a_fork_of_a_run_that_was_finished_by_hand_goes_on(tmp_path, run_dir):
    loop(run_dir, each=lambda run: run.step == 4 and run.finish())
    fork(run_dir, tmp_path / "new", 4)
    assert loop(tmp_path / "new").step == 9


@pytest.mark.parametrize(
    ("new", "step", "skip", "words"),
    [
        ("new", 5, [], "no checkpoint of step 5. It keeps 6, 9"),
        ("new", "newest", [], "Give a number, latest, best"),
        ("new", 6, ["6:7"], "already trained on step 6"),
        ("new", 6, ["9:7"], "Write the first and the last"),
        ("new", 6, ["7:99999999999"], "too far ahead"),
        ("run", 6, [], "lies in the old run"),
        ("run/new", 6, [], "lies in the old run"),
        (".", 6, [], "already there"),
    ],
)
def test_a_refused_fork_writes_nothing(tmp_path, run_dir, new, step, skip, words):
    loop(run_dir)
    before = on_disk(tmp_path)
    with pytest.raises(jr.Refused, match=words):
        fork(run_dir, tmp_path / new, step, skip)
    assert on_disk(tmp_path) == before


def test_a_damaged_checkpoint_is_not_forked(tmp_path, run_dir):
    loop(run_dir)
    flip_a_bit(largest_file(run_dir / "checkpoints/6"))
    with pytest.raises(jr.Refused, match="Checkpoint 6 is damaged"):
        fork(run_dir, tmp_path / "new", 6)
    assert steps(tmp_path / "new") == []


def test_half_a_fork_never_starts_from_zero_and_can_be_made_again(tmp_path, run_dir, monkeypatch):
    loop(run_dir)
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "copy_file", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fork(run_dir, tmp_path / "new", 6)
    shutil.rmtree(tmp_path / "new/attempts")
    with pytest.raises(jr.Refused, match="no sound one"):
        loop(tmp_path / "new")
    fork(run_dir, tmp_path / "new", 6)
    loop(tmp_path / "new")
    assert_same_run(tmp_path / "new", run_dir)
    with pytest.raises(jr.Refused, match="already there"):
        fork(run_dir, tmp_path / "new", 6)
