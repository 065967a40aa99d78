"""A loop of one's own, on pipelines that are no `Stream`."""

import json
import shutil
import signal
import threading

import grain
import jax
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.tools.checkpoints import checkpoints
from jaxresume.tools.export import export
from jaxresume.tools.fork import fork
from jaxresume.tools.inspect import inspect
from jaxresume.tools.records import records as records_of
from jaxresume.tools.report import report
from jaxresume.tools.status import status
from jaxresume.tools.verify import verify
from tests.support.loops import loop, make_state, make_stream, step
from tests.support.pipelines import (
    ONE_THREAD,
    Counting,
    Forgetful,
    grain_pipeline,
    records,
    with_mask,
)
from tests.support.runs import (
    assert_same_run,
    bits,
    ending,
    flip_a_bit,
    history,
    lines,
    on_disk,
    saves,
    steps,
)

full = pytest.mark.full


def filtered():
    ids = records(70).filter(lambda x: x % 3).to_iter_dataset(ONE_THREAD)
    windows = grain.experimental.WindowShuffleIterDataset(ids, window_size=7, seed=2)
    return windows.batch(4).map(with_mask)


def documents():
    return records(90).map(lambda x: {"t": np.full(1 + x % 5, x)}).to_iter_dataset(ONE_THREAD)


def rows_of(packed):
    return packed.batch(4).map(lambda batch: with_mask(batch["t"].sum(1)))


def packed():
    packer = grain.experimental.FirstFitPackIterDataset
    return rows_of(packer(documents(), length_struct={"t": 7}, num_packing_bins=3))


def concatenated():
    packer = grain.experimental.ConcatThenSplitIterDataset
    return rows_of(packer(documents(), length_struct={"t": 7}))


def mixed():
    parts = [records(size).to_iter_dataset(ONE_THREAD) for size in (30, 50)]
    both = grain.IterDataset.mix(parts).batch(4).map(with_mask)
    return grain.experimental.ThreadPrefetchIterDataset(both, prefetch_buffer_size=5)


def mapped_stream():
    return make_stream().map(lambda batch: {**batch, "id": batch["id"] * 2})


def ids_of(dataset):
    return [batch["id"][batch["example_mask"]].tolist() for batch in dataset]


@pytest.mark.parametrize(
    "make",
    [
        filtered,
        Counting,
        *(
            pytest.param(x, marks=full)
            for x in (grain_pipeline, packed, concatenated, mixed, mapped_stream)
        ),
    ],
)
def test_stops_and_crashes_give_the_batches_of_a_bare_loop(make, tmp_path, caplog):
    expected, run_dir = ids_of(make()), tmp_path / "run"
    assert loop(tmp_path / "baseline", make()).seen == expected
    assert loop(run_dir, make(), stop_at=2).seen == expected[:2]
    assert loop(run_dir, make(), every_steps=4, crash_at=7).seen == expected[2:6]
    assert loop(run_dir, make()).seen == expected[4:]
    assert "steps 5-6 run again: identical" in caplog.text
    assert_same_run(run_dir, tmp_path / "baseline")
    assert history(run_dir)[-1]["examples"] == sum(map(len, expected))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Saved at steps 2 and 3, of ten."""
    run = tmp_path_factory.mktemp("stopped") / "run"
    loop(run, Counting(), every_steps=2, stop_at=3)
    return run


@pytest.fixture
def copy(stopped, run_dir):
    return shutil.copytree(stopped, run_dir)


def test_the_checkpoint_holds_the_state_after_the_last_step_though_more_was_read(stopped):
    assert inspect(stopped).iterator["pipeline"] == [{"given": [3]}]
    assert json.loads((stopped / "checkpoints/3/manifest.json").read_text())["format"] == 4
    assert [one.offset for one in checkpoints(stopped)] == [8, 12]
    assert (status(stopped).step, status(stopped).last_step) == (3, None)


def test_the_last_step_is_saved_and_evaluated_once_and_a_rerun_changes_nothing(run_dir, caplog):
    evaluated, held_out = [], Counting(3)

    def evaluate(state):
        evaluated.append((run.step, ids_of(jax.device_get(list(run.batches(held_out))))))
        return {"loss": 1.0}

    for _ in range(2):
        before = on_disk(run_dir)
        options = {"evaluate": evaluate, "eval_every_steps": 3, "steps": 99}
        with jr.Run(run_dir, make_state, dataset=Counting(5), **options) as run:
            for batch in run:
                run.state, _ = step(run.state, batch)
        assert run.step == run.last_step == 5
    assert evaluated == [(3, ids_of(Counting(3))), (5, ids_of(Counting(3)))]
    assert [(line["step"], line["reasons"]) for line in lines(run_dir, "saves")] == [(5, ["last"])]
    assert before == on_disk(run_dir)
    assert (status(run_dir).state, status(run_dir).last_step) == ("finished", 5)
    assert "The data ends at step 5, short of 99 steps" in caplog.text
    assert "saving every 10m" in caplog.text

    with pytest.raises(jr.Refused, match="had ended at step 5, and now there is more"):
        loop(run_dir, Counting(6))
    assert loop(run_dir, Counting(6), allow_change=["data.transform"]).seen == [[20, 21, 22, 23]]


def test_a_stop_is_heard_while_the_pipeline_hangs(run_dir, monkeypatch):
    monkeypatch.setattr("jaxresume.run.datasets.pipeline.POLL_SECONDS", 0.01)
    monkeypatch.setattr("jaxresume.run.datasets.pipeline.NEXT_BATCH_SECONDS", 0.01)
    monkeypatch.setattr("jaxresume.data.pipelines.reader._CLOSING_SECONDS", 0.01)
    released = threading.Event()

    class Hanging(Counting):
        def __iter__(self):
            yield from super().__iter__()
            released.wait()

    loop(run_dir, Hanging(2), stop_at=2)
    released.set()
    assert (saves(run_dir), ending(run_dir, 1)["outcome"]) == ([2], "preempted")
    # That step turns out to have been the last.
    assert loop(run_dir, Counting(2), evaluate=lambda _: {"loss": 1.0}).seen == []
    assert (history(run_dir)[-1]["eval"], status(run_dir).state) == ({"loss": 1.0}, "finished")


def test_a_resume_with_no_batch_to_compare_says_so_and_checks_what_it_can(run_dir, caplog):
    with pytest.raises(ZeroDivisionError):
        loop(run_dir, Counting(before=lambda number: 1 / (3 - number)), every_steps=2)
    with pytest.raises(jr.Refused, match="has started over instead of going on after step 2"):
        loop(run_dir, Forgetful())
    loop(run_dir, Counting(first=-8), crash_at=3)  # as data that repeats just here
    assert "may not have resumed: its first batch now is the run's very first batch." in caplog.text
    caplog.clear()
    loop(run_dir, Counting(), steps=3)
    assert "This resume is not checked" in caplog.text
    assert "may not have resumed" not in caplog.text
    caplog.clear()
    loop(run_dir, Counting(), steps=4)
    assert "not checked" not in caplog.text


def test_a_state_that_stands_still_gets_a_warning(tmp_path, caplog):
    class Stuck(Counting):
        def state_dict(self):
            return {"given": [0]}

    loop(tmp_path / "sound", Counting(3))
    assert "stays the same" not in caplog.text
    loop(tmp_path / "stuck", Stuck(3))
    assert "state stays the same while its batches change" in caplog.text


def test_a_long_evaluation_says_that_it_is_still_running(run_dir, monkeypatch, caplog):
    monkeypatch.setattr("jaxresume.run.evaluation._FIRST_REMINDER_SECONDS", 0)
    loop(run_dir, Counting(1), each=lambda run: list(run.batches(Counting(2))))
    assert "still running, after 1 batches" in caplog.text


def test_a_stop_is_heard_while_a_stream_hangs(run_dir, monkeypatch):
    monkeypatch.setattr("jaxresume.run.datasets.stream.POLL_SECONDS", 0.01)
    monkeypatch.setattr("jaxresume.run.datasets.stream.NEXT_BATCH_SECONDS", 0.01)
    monkeypatch.setattr("jaxresume.run.loader._CLOSING_SECONDS", 0.01)
    released = threading.Event()

    def hang(record, _):
        if record["id"] == 4:
            while not any(x.name == "jaxresume-late-batch" for x in threading.enumerate()):
                released.wait(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            released.wait(60)
        return record

    with pytest.raises(jr.Preempted):
        loop(run_dir, make_stream(shuffle=False, transform=hang))
    released.set()
    assert saves(run_dir) == [1]


def test_an_error_of_the_pipeline_comes_at_its_own_step_after_the_save_before_it(run_dir):
    with pytest.raises(ZeroDivisionError):
        loop(run_dir, Counting(before=lambda number: 1 / (3 - number)), every_steps=2)
    assert (saves(run_dir), len(history(run_dir))) == ([2], 2)


def test_a_pipeline_that_fails_of_the_stop_signal_is_still_saved(run_dir):
    stepped = threading.Event()

    def die(number):
        if number == 3:
            stepped.wait()
            signal.raise_signal(signal.SIGTERM)
            raise RuntimeError("a worker has died")

    with pytest.raises(jr.Preempted):
        loop(run_dir, Counting(before=die), each=lambda run: run.step == 2 and stepped.set())
    assert saves(run_dir) == [2]


def test_a_pipeline_that_does_not_resume_is_named_and_nothing_is_changed(copy):
    before = on_disk(copy)
    with pytest.raises(
        jr.Refused, match=r"step 4 is not the one.*pipeline does not resume exactly"
    ):
        loop(copy, Forgetful())
    with pytest.raises(jr.Refused, match="read a batch for step 4, and now the data ends"):
        loop(copy, Counting(3))
    with pytest.raises(jr.Refused, match=r"could not load its state.*KeyError"):
        loop(copy, grain_pipeline())
    with pytest.raises(jr.Refused, match="was a pipeline of your own and is now a Stream"):
        loop(copy, make_stream())
    assert on_disk(copy) == before


def test_the_replay_catches_a_difference_past_the_first_batch(copy):
    loop(copy, Counting(), crash_at=7)
    other = Counting(before=lambda number: setattr(other, "first", 100 * (number == 5)))
    with pytest.raises(
        jr.Refused, match=r"Step 5 was run before.*pipeline does not resume exactly"
    ):
        loop(copy, other)


def test_a_stream_cannot_become_a_pipeline(run_dir):
    with jr.Run(run_dir, make_state, stream=make_stream(), steps=1) as run:
        for batch in run:
            run.state, _ = step(run.state, batch)
    with pytest.raises(jr.Refused, match="was a Stream and is now a pipeline"):
        loop(run_dir, mapped_stream())


def test_a_damaged_state_falls_back_to_the_checkpoint_before(copy):
    flip_a_bit(copy / "checkpoints/3/data/data.json", 0.9)
    assert not verify(copy).ok
    assert loop(copy, Counting(), steps=4).seen == ids_of(Counting())[2:4]
    assert (copy / "damaged/3").exists()


def test_the_tools_work_or_say_why_not(stopped, tmp_path):
    with pytest.raises(jr.Refused, match=r"records needs a jr\.Stream"):
        records_of(stopped, 2)
    with pytest.raises(jr.Refused, match=r"--skip-steps needs a jr\.Stream"):
        fork(stopped, tmp_path / "fork", 2, ["3:3"])
    assert not (tmp_path / "fork").exists()
    fork(stopped, tmp_path / "fork", 2)
    assert loop(tmp_path / "fork", Counting(), steps=3).seen == [[8, 9, 10, 11]]
    assert_same_run(tmp_path / "fork", stopped)
    export(stopped, tmp_path / "out")
    assert bits(jr.restore(tmp_path / "out")) == bits(jr.restore(stopped))
    report(stopped, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size


class Stateless:
    def __iter__(self):
        yield with_mask([1, 2, 3, 4])


class ReturnsNothing(Counting):
    def state_dict(self):
        pass


class Unstorable(Counting):
    def state_dict(self):
        return {"rng": np.random.default_rng()}


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ((x for x in ()), "generator into a class"),
        ([with_mask([1])], r"grain\.MapDataset\.source"),
        ({"x": np.arange(8)}, r"jr\.Stream\(data"),
        (5, "cannot save its position"),
        (Stateless(), "A Stateless cannot save its position"),
        (Unstorable(), r"state\['rng'\] is a Generator"),
        (Counting(0), "no batch at all"),
        (records(), r"single numbers, not batches.*\.batch\(n\)"),
        (
            records().batch(4).map(lambda _: {"text": ["a"] * 4}),
            "text .* only numbers.*in the pipeline",
        ),
        (records().batch(4).map(lambda _: Stateless()), "batch is a Stateless.*register its class"),
        (ReturnsNothing(), "state is None after its first batch"),
        (jr.Epochs(lambda _: ReturnsNothing()), "state is None after its first batch"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(dataset, message, run_dir):
    with pytest.raises(jr.Refused, match=message):
        loop(run_dir, dataset)
    assert not run_dir.exists()


def test_the_training_pipeline_cannot_be_evaluated_on_at_the_same_time(run_dir):
    dataset = Counting(100)
    with pytest.raises(jr.Refused, match="being read already"):
        loop(run_dir, dataset, each=lambda run: next(run.batches(dataset)))


def test_a_short_last_batch_and_any_pytree_arrive_as_they_are(run_dir):
    dataset = (
        records(10).batch(4).map(lambda ids: (ids, {"wide": np.zeros((len(ids), ids[0] + 1))}))
    )
    with jr.Run(run_dir, make_state, dataset) as run:
        for batch, expected in zip(run, dataset, strict=True):
            assert jax.tree.all(jax.tree.map(np.array_equal, batch, expected))
            run.state = jax.tree.map(lambda x: x + 1, run.state)
    assert [row["examples"] for row in history(run_dir)] == [4, 8, 10]


@full
def test_a_large_state_with_frozen_leaves(run_dir, tmp_path):
    class Buffered(Counting):
        def state_dict(self):
            return {**self.state, "buffer": np.arange(4_000_000, dtype="int32")}

        def load_state_dict(self, state):
            assert np.array_equal(state.pop("buffer"), np.arange(4_000_000))
            self.state = state

    def train(directory, **options):
        state = {**make_state(), "base": np.ones(100, "float32")}
        with jr.Run(directory, state, Buffered(4), frozen=["base"], **options) as run:
            for batch in run:
                run.state = {**run.state, **step({**run.state, "base": None}, batch)[0]}

    train(run_dir, steps=2)
    train(run_dir)
    train(tmp_path / "baseline")
    assert_same_run(run_dir, tmp_path / "baseline")
    assert steps(run_dir) == [2, 4]
    assert verify(run_dir).frozen
    assert verify(run_dir).ok
    assert inspect(run_dir).iterator["pipeline"][0]["given"] == [4]


def test_a_resume_on_other_devices_gets_the_same_batches(copy):
    two = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    sharding = jax.sharding.NamedSharding(two, jax.P("data"))
    assert loop(copy, Counting(), batch_sharding=sharding, steps=5).seen == ids_of(Counting(5))[3:]


def test_a_state_that_is_slow_to_copy_gets_a_warning(run_dir, monkeypatch, caplog):
    monkeypatch.setattr("jaxresume.data.pipelines.reader._SLOW_STATE_SECONDS", -1)
    loop(run_dir, Counting(20))
    assert "ms to copy after each batch" in caplog.text
