"""Damage to a run's records costs what is damaged and no more, and is never blamed on the data."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxresume as jr
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.run.checkpoints import checkpoints, choose
from jaxresume.run.directory import lines
from jaxresume.storage import files
from jaxresume.tools.fork import fork
from jaxresume.tools.status import status
from tests.run.test_history import changing_record
from tests.support.loops import loop, make_stream
from tests.support.runs import assert_same_run, history, steps


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    loop(folder / "baseline", every_epochs=None)
    loop(folder / "crashed", every_epochs=None, every_steps=4, crash_at=8)
    for stop in (2, 5, None):
        loop(folder / "thrice", stop_at=stop)
    return folder


def without_checksums(run):
    for file in run.glob("attempts/*/*/*.jsonl"):
        file.write_text(re.sub(r',"(crc|eval_data)":"\w+"', "", file.read_text()))


def change_a_digit(file, step, key):
    """The first of a number, the second of a fraction or a digest."""
    texts = file.read_text().split("\n")
    at = next(n for n, text in enumerate(texts) if text.startswith(f'{{"step":{step},'))
    before = re.search(rf'"{key}":(\d\.\d|".)?', texts[at]).end()
    other = "8" if texts[at][before] == "7" else "7"
    texts[at] = texts[at][:before] + other + texts[at][before + 1 :]
    file.write_text("\n".join(texts))


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("key", ["step", "epoch", "offset", "batch", "records", "loss"])
def test_a_changed_digit_costs_that_rows_comparison(made, run_dir, caplog, key, checksums):
    shutil.copytree(made / "crashed", run_dir)
    if not checksums:
        without_checksums(run_dir)
    change_a_digit(run_dir / "attempts/1/history/0.jsonl", 5, key)
    loop(run_dir, every_epochs=None)
    assert "damaged" in caplog.text
    assert "steps 6-7 run again: identical" in caplog.text
    assert "NOT EXACT" not in caplog.text
    assert_same_run(run_dir, made / "baseline")


def test_a_real_difference_still_shows_in_rows_without_checksums(run_dir):
    loop(run_dir, changing_record(17, 1), every_steps=3, crash_at=6)
    without_checksums(run_dir)
    with pytest.raises(jr.Refused, match=r"Step 5 was run before.*another batch"):
        loop(run_dir, changing_record(17, 2))


ROWS = [{"step": step, "batch": f"{step:016x}", "loss": step / 7} for step in range(1, 7)]
CONTENT = lines.HEADER + b"".join(map(lines.encode, ROWS))


@given(st.integers(0, len(CONTENT) - 2), st.integers(0, 7))
def test_a_flipped_bit_anywhere_costs_at_most_its_line(at, bit):
    content = bytearray(CONTENT)
    content[at] ^= 1 << bit
    read = [{k: x[k] for k in ROWS[0]} for x in lines.decode(files.Path("x"), bytes(content))]
    hit = CONTENT[:at].count(b"\n")
    assert read in (ROWS, [row for row in ROWS if row["step"] != hit])


FINITE = st.floats(allow_nan=False, allow_infinity=False)
ANY_TEXT = st.text(st.characters(exclude_categories=()))


@given(st.dictionaries(ANY_TEXT, FINITE | st.integers() | st.none() | ANY_TEXT))
@example({"\ud800": -0.0, "tiny": 5e-324, "huge": 1.7976931348623157e308, "long": 2**70})
def test_a_line_is_read_as_the_standard_library_reads_it(metrics):
    written = [{"step": 1}, {"step": 2, "metrics": metrics}]
    content = lines.HEADER + b"".join(map(lines.encode, written))
    expected = json.loads(json.dumps(written))
    assert repr(list(lines.decode(files.Path("x"), content))) == repr(expected)


def test_a_long_file_keeps_every_bit_of_its_floats_and_loses_only_a_damaged_line(caplog):
    losses = np.frombuffer(np.random.default_rng(0).bytes(8 * 5000))
    written = [{"step": n, "loss": x} for n, x in enumerate(losses[np.isfinite(losses)].tolist())]
    content = lines.HEADER + b"".join(map(lines.encode, written))
    damaged = content.replace(b'{"step":100,"loss"', b'{"step":100,"lost"')
    assert list(lines.decode(files.Path("x"), damaged)) == written[:100] + written[101:]
    assert "1 damaged lines of x" in caplog.text


def test_a_truncated_history_still_shows_the_true_step(made, run_dir, caplog):
    shutil.copytree(made / "baseline", run_dir)
    file = run_dir / "attempts/1/history/0.jsonl"
    os.truncate(file, file.read_text().index('{"step":5') + 20)
    assert (status(run_dir).step, status(run_dir).last_step) == (9, 9)
    assert "it lacks steps 5-9" in caplog.text
    caplog.clear()
    assert history(run_dir) == history(made / "baseline")[:4]
    assert "it lacks steps 5-9" in caplog.text


@pytest.mark.parametrize("lost", [[1], [2], [3], [1, 2, 3]])
@pytest.mark.parametrize("zeroed", [True, False])
def test_a_lost_record_of_an_attempt_costs_no_row(made, run_dir, tmp_path, lost, zeroed):
    shutil.copytree(made / "thrice", run_dir)
    for file in (run_dir / f"attempts/{number}/attempt.json" for number in lost):
        file.write_bytes(bytes(file.stat().st_size)) if zeroed else file.unlink()
    assert history(run_dir) == history(made / "baseline")
    now = status(run_dir)
    assert [(x.from_step, x.to_step) for x in now.attempts] == [(0, 2), (2, 5), (5, 9)]
    assert (now.state, now.step) == ("finished", 9)
    fork(run_dir, tmp_path / "fork", 6)
    loop(tmp_path / "fork")
    assert_same_run(tmp_path / "fork", made / "baseline")


def test_a_lost_folder_of_an_attempt_costs_only_its_own_rows(made, run_dir, caplog):
    shutil.copytree(made / "thrice", run_dir)
    shutil.rmtree(run_dir / "attempts/2")
    assert [row["step"] for row in history(run_dir)] == [1, 2, 6, 7, 8, 9]
    assert "it lacks steps 3-5" in caplog.text
    assert status(run_dir).attempts[0].superseded_steps == 0


@pytest.mark.parametrize("emptied", [True, False])
def test_a_lost_run_json_costs_nothing_and_a_resume_writes_it_anew(run_dir, emptied):
    loop(run_dir, stop_at=5, **BEST)
    (run_dir / "run.json").write_text("") if emptied else (run_dir / "run.json").unlink()
    assert status(run_dir).step == 5
    loop(run_dir, **BEST)
    assert json.loads((run_dir / "run.json").read_text())["id"]
    assert choose(run_dir, "best").name == "2"


def test_no_other_step_passes_for_a_best_one_that_is_damaged(run_dir):
    loop(run_dir, **BEST)
    (run_dir / "checkpoints/2/manifest.json").write_text("")
    with pytest.raises(Damaged, match="checkpoints/2 is damaged"):
        jr.restore(run_dir, "best")


def test_a_run_is_not_made_among_the_checkpoints_of_another(made, run_dir):
    shutil.copytree(made / "thrice", run_dir)
    for make in (loop, lambda place: fork(made / "thrice", place, 6)):
        with pytest.raises(jr.Refused, match="lies among the checkpoints"):
            make(run_dir / "checkpoints/70")
    assert steps(run_dir) == [6, 9]


@pytest.mark.parametrize("version", [3, 5, 9])
@pytest.mark.parametrize(
    "name", ["checkpoints/9/manifest.json", "run.json", "attempts/3/attempt.json"]
)
def test_a_flipped_bit_in_a_format_number_is_damage(made, run_dir, name, version):
    shutil.copytree(made / "thrice", run_dir)
    file = run_dir / name
    file.write_text(file.read_text().replace('"format": 1', f'"format": {version}', 1))
    loop(run_dir)
    assert (run_dir / "damaged/9").exists() == name.startswith("checkpoints")
    assert_same_run(run_dir, made / "baseline")


def test_a_manifest_of_format_3_with_a_digest_of_its_own_is_newer(made, run_dir):
    shutil.copytree(made / "thrice", run_dir)
    file = run_dir / "checkpoints/9/manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 3, "digest": "other"}))
    with pytest.raises(jr.Refused, match="has format version 3"):
        loop(run_dir)


def second_is_best(state):
    return {"loss": 1 + abs(int(state["count"]) - 2)}


BEST = {"evaluate": second_is_best, "eval_every_steps": 2, "keep_best": 1, "keep_last": 1}
HARM = {
    "cut off": lambda line: b"",
    "zeroed": lambda line: bytes(len(line)),
    "changed": lambda line: line.replace(b'"loss":1', b'"loss":7'),
}


@pytest.mark.parametrize("every_steps", [None, 1])
@pytest.mark.parametrize("harm", HARM)
def test_a_checkpoint_whose_score_is_unknown_stays(run_dir, caplog, harm, every_steps):
    loop(run_dir, stop_at=5, every_steps=every_steps, **BEST)
    file = run_dir / "attempts/1/history/0.jsonl"
    line = re.search(rb'\{"step":2,"eval".*\n', file.read_bytes())[0]
    file.write_bytes(file.read_bytes().replace(line, HARM[harm](line)))
    loop(run_dir, every_steps=every_steps, **BEST)
    assert steps(run_dir) == [2, 6, 9]
    assert "Checkpoint 2 may be the best and stays" in caplog.text
    assert checkpoints(run_dir)[0].kept_for == ["score unknown"]
    assert [row["step"] for row in history(run_dir)] == [*range(1, 10)]


def evaluating(run_dir, held_out, **options):
    """The loss is lowest at the step that the data names, and higher on later data."""

    def evaluate(state):
        target = int(next(iter(list(runs[0].batches(stream))))["id"][0])
        return {"loss": 10 * target + abs(int(state["count"]) - target)}

    runs, stream = [], jr.Stream({"id": np.full(4, held_out)}, batch_size=4, epochs=1)
    options = {**BEST, "evaluate": evaluate, "eval_every_steps": 1, **options}
    return loop(run_dir, make_stream(), each=runs.append, **options)


def test_scores_on_other_data_are_ranked_apart(run_dir):
    evaluating(run_dir, 2, steps=4)
    evaluating(run_dir, 7)
    assert steps(run_dir) == [2, 7, 9]
    assert choose(run_dir, "best").name == "7"


def test_scores_that_name_no_data_compare_with_new_ones(run_dir):
    evaluating(run_dir, 2, steps=4)
    without_checksums(run_dir)
    evaluating(run_dir, 2)
    assert steps(run_dir) == [2, 9]


def test_reading_grows_in_proportion_to_the_attempts(run_dir, monkeypatch):
    options = {**BEST, "eval_every_steps": 1, "keep_last": None}
    counts, touched = [], []
    for name in ("read", "names"):
        original = getattr(files, name)
        monkeypatch.setattr(files, name, lambda x, f=original: touched.append(x) or f(x))
    for step in range(1, 13):
        touched.clear()
        loop(run_dir, make_stream(epochs=None), steps=step, **options)
        status(run_dir)
        counts.append(sum(path.name in ("attempts", "attempt.json") for path in touched))
    assert counts[11] - counts[7] == counts[7] - counts[3]
