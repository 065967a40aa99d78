"""A loop of one's own recovers, and ends on the same bits whatever happens to it meanwhile."""

import contextlib
import json
import shutil

import grain
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import jaxresume as jr
from jaxresume.cli import tables
from jaxresume.errors import Diverged
from jaxresume.tools.compare import compare
from jaxresume.tools.fork import fork
from jaxresume.tools.records import records
from jaxresume.tools.report import report
from jaxresume.tools.status import status
from tests.support import spikes
from tests.support.runs import assert_same_run, bits, flip_a_bit, history, largest_file, steps
from tests.support.spikes import POLICY, loop, outcomes, stream, without

SKIPPED = [(20, "skipped", [17, 22])]
full = pytest.mark.full


@pytest.fixture(scope="module")
def recovered(tmp_path_factory):
    run = tmp_path_factory.mktemp("spike") / "run"
    loop(run, stream([20]), keep_last=None, every_steps=15)
    return run


def test_poisoned_batches_are_left_out_and_named(recovered):
    assert bits(jr.restore(recovered)) == without(range(17, 23))
    assert outcomes(recovered) == SKIPPED
    found = status(recovered)
    assert found.recoveries[0].records == list(range(64, 88))
    assert [row["record"] for row in records(recovered, 17).left_out] == list(range(64, 88))
    assert (records(recovered, 17).records[0], records(recovered, 18).left_out) == (88, [])
    assert [x.outcome for x in found.attempts] == ["recovering", "recovering", "finished"]
    assert (found.step, found.last_step, history(recovered)[-1]["examples"]) == (34, 34, 136)
    assert found.goodput.repeated > 0
    assert "steps 17-22, with the records 64, 65" in list(tables.status(found))[-1]


@full
@pytest.mark.parametrize("step", [12, 16])
def test_it_is_the_run_that_a_fork_gives(recovered, tmp_path, step):
    loop(tmp_path / "plain", stream([20]), on_spike=None, every_steps=4, keep_last=None)
    fork(tmp_path / "plain", tmp_path / "fork", step, ["17:22"])
    loop(tmp_path / "fork", stream([20]), on_spike=None)
    assert_same_run(tmp_path / "fork", recovered)
    assert compare(tmp_path / "plain", recovered).config["skipped by a recovery"][1] == [[17, 22]]
    assert not (tmp_path / "plain/recoveries").exists()


@full
@pytest.mark.parametrize(
    "saving",
    [
        {},
        {"every_steps": 1, "keep_last": 1},
        {"every_steps": 10, "keep_last": 1},
        {"every_steps": 21},
        {"every": 0.001, "keep_last": 1},
        {"keep_every_steps": 3},
        {"state": "arrays"},
    ],
    ids=str,
)
def test_saves_and_retention_change_nothing(recovered, run_dir, saving):
    arrays = {"state": spikes.make_state()} if "state" in saving else {}  # The step donates them.
    loop(run_dir, stream([20]), **saving | arrays)
    assert_same_run(run_dir, recovered)
    assert outcomes(run_dir) == SKIPPED


# The first pass makes 20 to 22 steps, and the second goes on from step 14.
@pytest.mark.parametrize(
    ("count", "event"),
    [
        (20, "SIGTERM"),
        *(pytest.param(n, "SIGTERM", marks=full) for n in (19, *range(21, 31))),
        *(pytest.param(n, "crash", marks=full) for n in range(20, 31)),
    ],
)
def test_a_stop_at_any_step_changes_nothing(recovered, run_dir, count, event, caplog):
    loop(run_dir, stream([20]), every_steps=7, keep_last=1, events={count: event})
    assert status(run_dir).state != "finished"
    loop(run_dir, stream([20]), every_steps=7, keep_last=1)
    assert_same_run(run_dir, recovered)
    assert outcomes(run_dir) == SKIPPED
    assert "NOT EXACT" not in caplog.text


def test_a_fault_of_the_machine_is_undone(run_dir, caplog):
    run = loop(run_dir, stream(batches=24), faults=[20], every_steps=18)
    assert bits(run.state) == without((), 24)
    assert outcomes(run_dir) == [(20, "machine fault", None)]
    fault = "MACHINE FAULT. The steps up to 20 gave different results the second time, from step 20"
    assert fault in caplog.text


@full
def test_a_batch_that_was_misread_once_is_a_fault_too(run_dir):
    misread = {76}

    def transform(record, _):
        is_misread = int(record["id"]) in misread
        misread.discard(int(record["id"]))
        return {**record, "harm": np.float32(50 * is_misread)}

    policy = POLICY | {"skip_before": 0}
    run = loop(run_dir, stream(transform=transform), on_spike=policy, every_steps=19, strict=True)
    assert bits(run.state) == without(())
    assert outcomes(run_dir) == [(20, "machine fault", None)]


@full
def test_a_fault_is_found_through_a_stop_and_beside_bad_data(recovered, run_dir):
    loop(run_dir, stream([20]), faults=[18], events={23: "SIGTERM"})
    assert outcomes(run_dir) == [(18, "checking", None)]
    loop(run_dir, stream([20]))
    assert outcomes(run_dir) == [(18, "machine fault", None), *SKIPPED]
    assert_same_run(run_dir, recovered)


@full
@pytest.mark.parametrize(("poisoned", "outcome"), [([], "not repeated"), ([20], "skipped")])
def test_where_rounding_may_differ_no_fault_is_claimed(run_dir, monkeypatch, poisoned, outcome):
    loop(run_dir, stream(poisoned), faults=[20], events={24: "crash"})
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    loop(run_dir, stream(poisoned))
    assert [x[:2] for x in outcomes(run_dir)] == [(20, outcome)]


@full
@pytest.mark.parametrize("saving", [{}, {"every_steps": 1, "keep_last": 1}], ids=str)
def test_spikes_in_a_row_reach_back_over_each_others_gaps(run_dir, saving):
    run = loop(run_dir, stream([25, 28, 31]), **saving)
    assert [x[2] for x in outcomes(run_dir)] == [[22, 27], [19, 24], [16, 21]]
    assert bits(run.state) == without(range(16, 34))
    named = [record for x in status(run_dir).recoveries for record in x.records]
    assert sorted(named) == list(range(15 * 4, 33 * 4))


@full
def test_the_limit_holds_until_it_is_raised(run_dir, caplog):
    for _ in range(2):
        with pytest.raises(Diverged, match="1 of the 1 recoveries"):
            loop(run_dir, stream([20, 23]), on_spike=POLICY | {"limit": 1}, every_steps=2)
        assert outcomes(run_dir) == SKIPPED
    run = loop(run_dir, stream([20, 23]), on_spike=POLICY | {"limit": 2})
    assert "on_spike has changed (limit: 1 -> 2)" in caplog.text
    assert bits(run.state) == without(range(14, 26))


@full
@pytest.mark.parametrize(("poisoned", "gone"), [(40, range(37, 41)), (3, range(2, 6))])
def test_a_divergence_at_either_end(run_dir, poisoned, gone):
    for _ in range(2):
        run = loop(run_dir, stream([poisoned], poison=np.nan), evaluate=lambda _: {"loss": 1.0})
        assert bits(run.state) == without(gone)
        assert (run.step, len(status(run_dir).attempts)) == (40 - len(gone), 3)
    assert "eval" in history(run_dir)[-1]
    (found,) = status(run_dir).recoveries
    assert (found.cause, len(found.records)) == ("divergence", 4 * len(gone))


@full
def test_an_undone_evaluation_neither_stops_the_run_nor_is_the_best(run_dir):
    scores = {6: 5.0, 12: 3.0, 18: 1.0}

    def evaluate(_):
        run, is_undone = runs[-1], outcomes(run_dir) != SKIPPED
        return {"loss": scores[run.step] if run.step < 17 or is_undone else 4.0}

    runs = []
    options = {"eval_every_steps": 6, "keep_best": 1, "keep_last": 1, "patience": 2}
    run = loop(run_dir, stream([20]), each=runs.append, evaluate=evaluate, **options)
    assert run.step == 24
    assert bits(jr.restore(run_dir, "best")) == bits(jr.restore(run_dir, 12))


@full
def test_a_gap_over_an_epochs_end_in_shuffled_data(run_dir, tmp_path):
    seed = next(
        n
        for n in range(99)
        if list(stream([7], batches=23, shuffle=True, seed=n))[21]["harm"].any()
    )
    options = {"evaluate": lambda state: {"loss": state["w"][0]}, "steps": 22}
    two = {"batches": 23, "shuffle": True, "epochs": 2, "seed": seed}
    loop(run_dir, stream([7], **two), **options)
    loop(tmp_path / "plain", stream([7], **two), on_spike=None, every_steps=18, **options)
    fork(tmp_path / "plain", tmp_path / "fork", 18, ["19:24"])
    loop(tmp_path / "fork", stream([7], **two), on_spike=None, **options)
    assert_same_run(run_dir, tmp_path / "fork")
    assert [row["step"] for row in history(run_dir) if "eval" in row] == [18, 22]


@full
def test_a_mixtures_records_are_named_with_their_sources(run_dir):
    sources = {"clean": spikes.columns(), "dirty": spikes.columns([11])}
    data = jr.Stream(jr.Mixture(sources, {"clean": 1, "dirty": 1}), batch_size=4, shuffle=False)
    run = loop(run_dir, data, steps=30, on_spike=POLICY | {"threshold": 50})
    (found,) = status(run_dir).recoveries
    assert ("dirty", 40) in zip(found.sources, found.records, strict=True)
    assert (run.step, float(run.state["harm"])) == (30, 0)


@pytest.mark.parametrize(
    ("poisoned", "events", "gone"),
    [
        ([20], {}, range(17, 23)),
        pytest.param([20, 23], {30: "SIGTERM"}, range(14, 26), marks=full),
        pytest.param([39], {}, range(36, 41), marks=full),
    ],
)
def test_a_pipeline_passes_over_batches_by_reading_them(run_dir, poisoned, events, gone):
    data = grain.MapDataset.source(list(stream(poisoned)))
    loop(run_dir, data, events=events, every_steps=15)
    run = loop(run_dir, data)
    assert bits(run.state) == without(gone)
    assert history(run_dir)[-1]["examples"] == 4 * (40 - len(gone))
    assert status(run_dir).recoveries[0].records is None


@full
@pytest.mark.parametrize(
    ("skips", "gone"),
    [
        ([], range(17, 23)),
        (["16:17"], range(16, 24)),
        (["16:16"], range(16, 23)),
        (["17:18", "18:19"], range(17, 26)),
    ],
)
def test_a_fork_keeps_the_gap_that_lies_ahead(recovered, run_dir, skips, gone):
    fork(recovered, run_dir, 15, skips)
    assert bits(loop(run_dir, stream([20]), on_spike=None).state) == without(gone)


@full
@pytest.mark.parametrize("lost", ["checkpoint", "history", "recoveries"])
def test_damage_changes_nothing(recovered, run_dir, lost):
    shutil.copytree(recovered, run_dir, dirs_exist_ok=True)
    for step in (30, 34):
        shutil.rmtree(run_dir / f"checkpoints/{step}")
    if lost == "checkpoint":
        flip_a_bit(largest_file(run_dir / "checkpoints/16"))
    elif lost == "history":
        shutil.rmtree(run_dir / "attempts/2/history")
    else:
        flip_a_bit(run_dir / "recoveries/3.json")
    assert bits(loop(run_dir, stream([20])).state) == without(range(17, 23))
    assert outcomes(run_dir) == SKIPPED


@full
def test_with_no_sound_checkpoint_that_is_old_enough_the_gap_is_shorter(run_dir, caplog):
    loop(run_dir, stream([20]), events={18: "SIGTERM"})
    flip_a_bit(largest_file(run_dir / "checkpoints/1"))
    assert bits(loop(run_dir, stream([20])).state) == without(range(19, 23))
    assert "goes back only to step 18" in caplog.text
    assert outcomes(run_dir) == [(20, "skipped", [19, 22])]


@full
@pytest.mark.parametrize("change", ["on_spike", "settings"])
def test_it_goes_back_no_further_than_a_change(run_dir, change):
    before = {"on_spike": None} if change == "on_spike" else {"settings": {"rate": 1}}
    after = {} if change == "on_spike" else {"settings": {"rate": 2}, "allow_change": ["rate"]}
    loop(run_dir, stream([20], poison=np.inf), events={18: "SIGTERM"}, every_steps=4, **before)
    run = loop(run_dir, stream([20], poison=np.inf), **after)
    assert bits(run.state) == without(range(19, 23))


@full
def test_turning_it_off_ends_a_check_and_the_new_format(run_dir):
    loop(run_dir, stream([20]), events={24: "SIGTERM"})
    loop(run_dir, stream([20]), on_spike=None)
    assert outcomes(run_dir) == [(20, "abandoned", None)]
    assert json.loads((run_dir / "checkpoints/40/manifest.json").read_text())["format"] == 1
    assert len(steps(run_dir)) == 2


@full
def test_a_loop_with_its_own_copy_of_the_state_is_started_again(recovered, run_dir):
    def launch():
        with jr.Run(run_dir, spikes.make_state, stream([20]), on_spike=POLICY) as run:
            state = run.state
            for batch in run:
                state, loss = spikes.step(state, batch)
                run.state = state
                run.log(loss=loss)

    for _ in range(2):
        with pytest.raises(jr.Preempted):
            launch()
    launch()
    assert_same_run(run_dir, recovered)


def test_a_loop_that_logs_no_loss_is_told(run_dir, caplog):
    with jr.Run(run_dir, spikes.make_state, stream(), on_spike={}, steps=1) as run:
        for batch in run:
            run.state, _ = spikes.step(run.state, batch)
    assert "on_spike needs the loss" in caplog.text


@full
def test_tensorboard_a_tracker_and_the_report_follow_the_run_back(run_dir, tmp_path):
    began = []

    def tracker(info):
        began.append(info.step)
        return contextlib.nullcontext(lambda *_: None)

    loop(run_dir, stream([20]), tensorboard=True, tracker=tracker, every_steps=15)
    files = sorted(run_dir.glob("tensorboard/events.*"))
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    shown = [
        (x.step, v.simple_value) for x in events for v in x.summary.value if v.tag == "train/loss"
    ]
    assert shown == [(row["step"], row["loss"]) for row in history(run_dir)]
    assert began == [0, 15, 16]
    report(run_dir, tmp_path / "page.html")
    assert "left out the batches of steps 17-22" in (tmp_path / "page.html").read_text()


class Batches:
    """A pipeline that holds its own position, so going back has to move the very same object."""

    def __init__(self):
        self.batches, self.given = list(stream([20])), 0

    def __iter__(self):
        while self.given < len(self.batches):
            self.given += 1
            yield self.batches[self.given - 1]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@full
@pytest.mark.parametrize(
    "build",
    [
        Batches,
        lambda: iter(grain.MapDataset.source(Batches().batches).to_iter_dataset()),
        lambda: jr.Epochs(lambda n: grain.MapDataset.source(Batches().batches[n * 20 :][:20]), 2),
    ],
    ids=["state_dict", "iterator", "epochs"],
)
def test_each_kind_of_pipeline_goes_back(run_dir, build):
    assert bits(loop(run_dir, build(), strict=True).state) == without(range(17, 23))
