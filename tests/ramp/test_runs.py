"""A ramp in a loop of one's own: resumes, consent, records, forks and recoveries."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint import manifest
from jaxresume.cli import progress
from jaxresume.errors import Refused
from jaxresume.run.options import Progress
from jaxresume.run.saving.costs import CostMeter, SaveTimes
from jaxresume.storage import files
from jaxresume.tools.compare import compare
from jaxresume.tools.fork import fork
from jaxresume.tools.records import records
from jaxresume.tools.status import status
from tests.support import loops, spikes
from tests.support.loops import loop, make_stream
from tests.support.runs import assert_same_run, history

RAMP = {1: 8, 4: 16, 7: 24}


def ramped(ramp=RAMP, size=100, **options):
    options = {"epochs": 2, "batch_size": ramp[max(ramp)], **options}
    return make_stream(size, batch_ramp=ramp, **options)


def in_order(ramp=RAMP):
    return ramped(ramp, 200, shuffle=False, epochs=1)


def flat(batches):
    return list(itertools.chain(*batches))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Two epochs of 100 records."""
    path, told = tmp_path_factory.mktemp("ramp") / "run", []
    run = loop(path, ramped(), every_steps=2, keep_last=None, on_step=told.append)
    return path, run, told


def test_the_epochs_and_the_last_step_follow_the_ramp(baseline):
    path, run, told = baseline
    sizes = [8, 8, 8, 16, 16, 16, 24, 4, 24, 24, 24, 24, 4]
    assert list(map(len, run.seen)) == sizes
    assert (
        flat(run.seen) == next(iter(make_stream(100, batch_size=200, tail="carry")))["id"].tolist()
    )
    assert [row["examples"] for row in history(path)] == list(itertools.accumulate(sizes))
    assert [(x.last_step, x.batch_size, x.examples_left) for x in told[2:4]] == [
        (13, 8, 3 * 16 + 7 * 24),
        (13, 16, 2 * 16 + 7 * 24),
    ]


def test_stops_and_crashes_around_a_change_end_on_the_baseline(baseline, run_dir, caplog):
    options = {"every_steps": 5, "train_step": loops.step, "strict": True}
    for event in ({"stop_at": 3}, {"stop_at": 4}, {"crash_at": 8}, {}):
        loop(run_dir, ramped(), **event, **options)
    assert "run again: identical" in caplog.text
    assert "the batch size is 16 from step 4 on" in caplog.text
    assert "not compared" not in caplog.text
    assert_same_run(run_dir, baseline[0])


def test_an_edit_shows_at_a_resume_with_another_size(run_dir):
    def edited(state, batch):
        state, loss = loops.step(state, batch)
        return state, jnp.tanh(loss)

    loop(run_dir, ramped(), stop_at=3, train_step=loops.step)
    with pytest.raises(Refused, match=r"code has changed since step 3.*tanh"):
        loop(run_dir, ramped(), train_step=edited, strict=True)


def test_records_names_the_batch_of_each_step(baseline):
    path, run, _ = baseline
    assert [records(path, step).records for step in range(1, 14)] == run.seen


def test_a_ramp_that_is_added_ahead_needs_consent_and_gives_the_same_run(baseline, run_dir, caplog):
    loop(run_dir, make_stream(100, batch_size=8, epochs=2), stop_at=3)
    stored = [
        json.loads((run_dir / "checkpoints/3" / name).read_text())
        for name in ("manifest.json", "data/data.json")
    ]
    assert (stored[0]["format"], "step" in stored[1]) == (1, False)
    with pytest.raises(Refused, match=r'data.batch_ramp: null -> {"1": 8, "4": 16, "7": 24}'):
        loop(run_dir, ramped())
    loop(run_dir, ramped(), allow_change=["data.batch_ramp"], stop_at=5)
    loop(run_dir, ramped())
    assert "already made" not in caplog.text
    assert_same_run(run_dir, baseline[0])


def test_a_change_to_past_steps_holds_only_from_the_resume_on(run_dir, caplog):
    seen = loop(run_dir, in_order(), stop_at=5).seen
    other = in_order({1: 8, 3: 32, 8: 24})
    with pytest.raises(Refused, match=r"adding --allow-change data.batch_ramp \("):
        loop(run_dir, other)
    seen += loop(run_dir, other, allow_change=["data.batch_ramp"], stop_at=8).seen
    assert "Those steps stay as they were, and the new ramp holds from step 6 on" in caplog.text
    even = make_stream(200, batch_size=24, shuffle=False, epochs=1)
    seen += loop(run_dir, even, allow_change=["data.batch_ramp"]).seen
    assert list(map(len, seen)) == [8, 8, 8, 16, 16, 32, 32, 24, 24, 24, 8]
    assert flat(seen) == list(range(200))
    assert [records(run_dir, step).records for step in range(1, 12)] == seen


@pytest.mark.parametrize("ramp", [{1: 8}, {1: 8, 4: 16}], ids=["removed", "shortened"])
def test_consent_to_the_ramp_is_all_that_a_new_last_size_needs(run_dir, ramp):
    loop(run_dir, ramped(), stop_at=2)
    with pytest.raises(Refused, match=r"adding --allow-change data.batch_ramp \("):
        loop(run_dir, ramped(ramp))
    run = loop(run_dir, ramped(ramp), allow_change=["data.batch_ramp"], stop_at=3)
    assert run.step == 3


def test_consent_to_the_ramp_is_no_consent_to_another_size_without_one(run_dir):
    loop(run_dir, ramped({1: 8}), stop_at=2)
    with pytest.raises(Refused, match=r"adding --allow-change data.batch_size \("):
        loop(run_dir, ramped({1: 16}), allow_change=["data.batch_ramp"])


@pytest.mark.parametrize("before", [RAMP, {1: 8}], ids=["changed", "added"])
def test_a_ramp_that_changes_further_on_does_not_hide_an_edited_transform(run_dir, before):
    def edited(record, generator):
        return {"id": record["id"] + 1}

    loop(run_dir, ramped(before), stop_at=2)
    stream = ramped({1: 8, 9: 32}, transform=edited)
    with pytest.raises(Refused, match="The batch of step 3 is not the one that this run had read"):
        loop(run_dir, stream, allow_change=["data.batch_ramp"])


@pytest.mark.process
def test_compare_names_another_ramp_once(job, tmp_path):
    other = [f"run_dir={tmp_path}/run", "data.batch_ramp={1: 8, 2: 16}", "train.steps=1"]
    jr.train(job.config, other)
    found = compare(job.baseline, tmp_path / "run").config
    assert [key for key in found if "batch" in key] == ["data.batch_ramp"]


def test_a_size_that_is_never_reached_gets_a_warning(run_dir, caplog):
    loop(run_dir, ramped(), steps=4)
    assert "ends at step 4, before the batch size of 24 begins at step 7" in caplog.text


def test_a_size_that_the_devices_do_not_divide_is_refused_at_the_start(run_dir):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    with pytest.raises(Refused, match="The size 6 in batch_ramp does not divide among 4 devices"):
        loop(run_dir, ramped({1: 8, 900: 6, 1001: 8}), batch_sharding=rows)


@pytest.mark.parametrize("made", [2, 9], ids=["steps to come", "steps that were made"])
def test_a_fork_skips_the_records_of_the_old_runs_steps(run_dir, tmp_path, made):
    loop(run_dir, in_order(), every_steps=2, keep_last=None, stop_at=made)
    fork(run_dir, tmp_path / "fork", 2, ["5:7"])
    forked = loop(tmp_path / "fork", in_order())
    assert flat(forked.seen) == [*range(16, 40), *range(96, 200)]
    assert list(map(len, forked.seen)) == [8, 16, 16, 16, 24, 24, 24]
    assert status(tmp_path / "fork").last_step == 9
    assert [records(tmp_path / "fork", step).records for step in range(3, 10)] == forked.seen


def test_a_fork_warns_where_its_batches_may_not_meet_a_second_range(baseline, tmp_path, caplog):
    fork(baseline[0], tmp_path / "fork", 2, ["3:3", "9:9"])
    assert "The batch that reaches into it is then left out whole" in caplog.text


def spiking_run(directory, **options):
    """Step 16 has the poisoned record 136. Steps 13 to 18 have the records 96 to 175."""
    harm = 50.0 * (np.arange(320) == 136)
    data = {"id": np.arange(320), "harm": harm.astype("float32")}
    stream = jr.Stream(data, batch_size=16, batch_ramp={1: 8, 15: 16}, epochs=1, shuffle=False)
    options = {"on_spike": spikes.POLICY, "every_steps": 6, "keep_last": None, **options}
    with jr.Run(directory, loops.make_state, stream, **options) as run:
        for batch in run:
            run.state, loss = loops.step(run.state, batch)
            run.log(loss=1 + 0.1 * (run.step % 3) + 0.01 * loss + batch["harm"].sum())


def test_a_recovery_leaves_out_the_records_of_its_steps(run_dir, tmp_path):
    spiking_run(run_dir)
    (recovery,) = status(run_dir).recoveries
    assert (recovery.skip_steps, recovery.records) == ([13, 18], list(range(96, 176)))
    read = [records(run_dir, row["step"]).records for row in history(run_dir)]
    assert list(map(len, read)) == [8] * 14 + [16] * 8
    assert flat(read) == [*range(96), *range(176, 320)]

    fork(run_dir, tmp_path / "fork", 6)
    spiking_run(tmp_path / "fork")
    assert_same_run(tmp_path / "fork", run_dir)
    with pytest.raises(Refused, match="the fork would leave out other records"):
        fork(run_dir, tmp_path / "skipping", 6, ["8:9"])


@pytest.mark.parametrize(("harm", "spikes_at"), [(0, []), (80, [44])])
def test_the_noise_of_smaller_batches_is_no_spike(run_dir, harm, spikes_at):
    noise = np.random.default_rng(0).normal(size=40 * 512 + 800)
    noise[40 * 512 + 3 * 8] += harm  # in step 44
    stream = jr.Stream({"x": noise}, batch_size=8, batch_ramp={1: 512, 41: 8}, shuffle=False)
    policy = {"window": 32, "skip_before": 1, "skip_after": 1}
    with jr.Run(run_dir, {"n": np.int32(0)}, stream, steps=90, on_spike=policy) as run:
        for batch in run:
            run.state = {"n": run.state["n"] + 1}
            run.log(loss=5 + np.asarray(batch["x"]).mean())
    assert [one.step for one in status(run_dir).recoveries] == spikes_at


def test_the_speed_starts_anew_at_each_size(baseline):
    """Otherwise it would count the time that compiling took, for many steps to come."""
    unknown = {now.step for now in baseline[2] if now.examples_per_second is None}
    assert {1, 4, 7} <= unknown <= set(range(1, 8))


def test_a_flipped_bit_in_the_format_number_is_damage(baseline, tmp_path):
    text = (baseline[0] / "checkpoints/2/manifest.json").read_text()
    for number in (17, 14, 36):
        flipped = text.replace('"format": 16', f'"format": {number}', 1)
        (tmp_path / "manifest.json").write_text(flipped)
        with pytest.raises(manifest.Damaged, match=f"has turned to {number}"):
            manifest.read(files.resolve(tmp_path))


def test_longer_steps_are_not_taken_for_the_cost_of_a_save():
    meter, clock = CostMeter(), itertools.accumulate([1.0] * 50 + [30.0] + [2.0] * 20)
    for _ in range(50):
        meter.after_step(next(clock), False, None)
    meter.forget_the_pace()
    save = SaveTimes(pause=0.0, seconds=8.0)
    for step, now in enumerate(clock):
        meter.after_step(now, 10 <= step < 14, save if step >= 14 else None)
    assert meter.step_seconds == 2.0
    assert meter.cost.lost == pytest.approx(0.08)


def test_the_time_left_counts_the_larger_batches_to_come(monkeypatch):
    lines, clock = [], itertools.count()
    paced = progress._Paced(0, lambda _, text: lines.append(text))
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: next(clock))
        for step in (1, 2):
            left = (4 - step) * 8 + 6 * 32
            paced(Progress(step, 10, 0, 8 * step, 1.0, 0, {}, batch_size=8, examples_left=left))
    assert lines[-1].endswith(" 26s left")
