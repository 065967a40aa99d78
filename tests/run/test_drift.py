"""What may change at a resume."""

import dataclasses
import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.run.resume.drift import Settings
from tests.support.loops import loop, make_state, make_stream
from tests.support.runs import history, on_disk

EVERYTHING = ["seed", "data", "rate"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": make_stream(seed=1)}, "seed: 0 -> 1"),
        ({"stream": make_stream(shuffle=False)}, "data.shuffle"),
        ({"stream": make_stream(tail="carry")}, "data.tail"),
        ({"stream": make_stream(11)}, "had 10 records and now has 11"),
        ({"stream": jr.Stream({"id": np.arange(10)[::-1]}, batch_size=4)}, "other values in id"),
        ({"state": {"w": jnp.zeros(2048)}}, "count is missing"),
        ({"state": {**make_state(), "new": 1}}, "new is not in the checkpoint"),
        ({"state": {**make_state(), "w": jnp.zeros(9)}}, r"w was float32\[2048\] and is now"),
        ({"state": {**make_state(), "count": jnp.float32(0)}}, "count was int32"),
    ],
)
def test_what_may_never_change_is_refused_by_name_and_nothing_is_touched(run_dir, options, message):
    loop(run_dir, stop_at=2)
    (run_dir / "checkpoints/3.saving").mkdir()
    before = on_disk(run_dir)
    with pytest.raises(jr.Refused, match=f"(?s){message}.*init_from={run_dir}/checkpoints/2"):
        loop(run_dir, allow_change=EVERYTHING, **options)
    assert on_disk(run_dir) == before


def test_consent_is_needed_once_and_is_recorded_with_its_step(run_dir):
    loop(run_dir, stop_at=2, settings={"adam": {"rate": 0.1, "betas": (1, 2)}})
    new, before = {"adam": {"rate": 0.2, "betas": [1.0, 2]}}, on_disk(run_dir)
    with pytest.raises(jr.Refused, match=r"(?s)adam\.rate: 0.1 -> 0.2.*--allow-change adam\.rate "):
        loop(run_dir, settings=new, allow_change=["adam.betas"])
    assert on_disk(run_dir) == before
    loop(run_dir, crash_at=3, settings=new, allow_change=["adam"])
    loop(run_dir, stop_at=4, settings=new)
    recorded = json.loads((run_dir / "attempts/3/attempt.json").read_text())["changes"]
    assert recorded == [{"key": "adam.rate", "before": 0.1, "now": 0.2, "step": 2}]
    with pytest.raises(jr.Refused, match=r"0.2 -> 0.1"):
        loop(run_dir, settings={"adam": {"rate": 0.1, "betas": (1, 2)}})


def test_a_fallback_to_before_a_consented_change_goes_on_under_it_and_says_so(run_dir, caplog):
    loop(run_dir, stop_at=3, settings={"rate": 1})
    loop(run_dir, stop_at=5, settings={"rate": 2}, allow_change=["rate"])
    (run_dir / "checkpoints/5/manifest.json").unlink()
    caplog.clear()
    assert len(loop(run_dir, settings={"rate": 2}).seen) == 6
    assert "continuing with the allowed change rate: 1 -> 2" in caplog.text


@pytest.mark.parametrize("tail", ["pad", "carry", "drop"])
def test_another_batch_size_goes_on_from_the_next_unread_example(run_dir, tail):
    first = loop(run_dir, make_stream(18, tail=tail, epochs=2), stop_at=3)
    larger = make_stream(18, tail=tail, epochs=2, batch_size=8)
    with pytest.raises(jr.Refused, match=r"--allow-change data\.batch_size"):
        loop(run_dir, larger)
    second = loop(run_dir, larger, allow_change=["data.batch_size"])
    order = [jr.IndexSampler(18).indices(epoch, np.arange(18)).tolist() for epoch in (0, 1)]
    expected = order[0][:12] + order[1][:16] if tail == "drop" else order[0] + order[1]
    assert list(itertools.chain(*first.seen, *second.seen)) == expected
    assert history(run_dir)[-1]["examples"] == len(expected)


def adding(amount):
    return make_stream(transform=lambda record, _: {"id": record["id"] + amount})


def test_a_changed_transform_is_caught_at_the_first_batch(run_dir):
    loop(run_dir, adding(0), stop_at=4)
    before = on_disk(run_dir)
    with pytest.raises(jr.Refused, match=r"step 5.*--allow-change data\.transform"):
        loop(run_dir, adding(1))
    assert on_disk(run_dir) == before
    loop(run_dir, adding(1), crash_at=6, allow_change=["data.transform"])
    with pytest.raises(jr.Refused):
        loop(run_dir, adding(2))
    assert loop(run_dir, adding(1)).step == 9


def test_a_changed_transform_is_caught_when_a_finished_run_is_given_more_epochs(run_dir):
    loop(run_dir, adding(0))
    more = make_stream(epochs=4, transform=lambda record, _: {"id": record["id"] + 1})
    with pytest.raises(jr.Refused, match=r"--allow-change data\.transform"):
        loop(run_dir, more)


def test_before_the_first_checkpoint_anything_may_change(run_dir):
    loop(run_dir, crash_at=3)
    assert len(loop(run_dir, make_stream(16, seed=4, epochs=1)).seen) == 4
    assert len(history(run_dir)) == 4


def test_settings_may_be_what_people_keep_hyperparameters_in(run_dir):
    @dataclasses.dataclass
    class Hyper:
        rate: float = np.float32(0.5)
        dtype: type = jnp.bfloat16
        missing: float = float("nan")

    loop(run_dir, stop_at=1, settings={"hyper": Hyper(), "seed": 3})
    loop(run_dir, stop_at=2, settings={"hyper": Hyper(), "seed": 3})
    with pytest.raises(jr.Refused, match='"bfloat16" -> "float32"'):
        loop(run_dir, settings={"hyper": Hyper(dtype=np.float32), "seed": 3})


def test_a_key_that_is_newer_than_the_run_is_no_change_at_its_default():
    assert Settings({"old": 1, "new": 5}, defaults={"new": 5}).changes_since({"old": 1}) == []
    assert len(Settings({"old": 1, "new": 6}, defaults={"new": 5}).changes_since({"old": 1})) == 1


def test_init_from_starts_a_new_run_from_anothers_state(tmp_path, run_dir):
    loop(tmp_path / "source")
    loop(run_dir, init_from=tmp_path / "source", stop_at=2)
    resumed = loop(run_dir, init_from=tmp_path / "gone")
    assert (resumed.step, resumed.state["count"]) == (9, 18)
