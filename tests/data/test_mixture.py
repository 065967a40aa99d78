import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxresume as jr
from jaxresume.data.blending import quotas_of
from jaxresume.tools.fork import fork
from jaxresume.tools.records import records
from tests.support.loops import loop

SIZES = {"a": 7, "b": 5000, "c": 30}
FIRST = {"a": 0, "b": 10_000, "c": 20_000}


def stream(weights, batch_size=8, **options):
    sources = {name: {"id": FIRST[name] + np.arange(SIZES[name])} for name in weights}
    return jr.Stream(jr.Mixture(sources, weights), batch_size=batch_size, **options)


def take(batches, count):
    return [int(x) for batch in itertools.islice(batches, count) for x in batch["id"]]


def by_source(ids):
    return {name: [x for x in ids if x // 10_000 == FIRST[name] // 10_000] for name in SIZES}


def test_the_order_is_frozen():
    golden = [12244, 3, 12393, 20006, 14148, 20017, 10163, 2]
    golden += [13500, 1, 14814, 20024, 20028, 13963, 10698, 0]
    assert take(stream({"a": 0.25, "b": 0.5, "c": 0.25}, seed=3), 2) == golden


def test_each_block_is_in_proportion_and_each_source_has_whole_epochs():
    ids = take(stream({"a": 0.2, "b": 0.5, "c": 0.3}, batch_size=500), 50)
    blocks = np.reshape(ids, (-1, 10)) // 10_000
    assert {tuple(np.bincount(block)) for block in blocks} == {(2, 5, 3)}
    for name, own in by_source(ids).items():
        epochs = np.reshape(own[: len(own) - len(own) % SIZES[name]], (-1, SIZES[name]))
        assert (np.sort(epochs) == FIRST[name] + np.arange(SIZES[name])).all()
        assert (epochs[0] != epochs[1]).any()


def test_no_host_falls_on_a_pattern():
    sources = np.reshape(take(stream({"b": 1, "c": 1}, batch_size=2), 2000), (-1, 2)) // 10_000
    assert sources.mean(axis=0) == pytest.approx([1.5, 1.5], abs=0.05)


def test_weights_become_small_whole_numbers():
    assert quotas_of({"a": 0.7, "b": 0.3, "c": 0}) == {"a": 7, "b": 3, "c": 0}
    assert quotas_of({"a": 1 / 3, "b": 2 / 3}) == {"a": 1, "b": 2}
    assert quotas_of({"a": 1e-10, "b": 3e-10}) == {"a": 1, "b": 3}
    assert quotas_of({"a": 1e-12, "b": 1})["a"] == 1
    assert sum(quotas_of({"a": np.pi, "b": np.e}).values()) == 2**16


@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3, st.integers(1, 9)), min_size=2, max_size=4))
def test_new_weights_and_batch_sizes_skip_and_repeat_no_record(phases):
    ids, state = [], None
    for a, b, c, size in phases:
        batches = iter(stream({"a": a + 1, "b": b, "c": c}, batch_size=size, prefetch=0))
        if state:
            batches.set_state(state)
        ids += take(batches, 5)
        state = batches.get_state()
    for name, own in by_source(ids).items():
        assert own == take(stream({name: 1}, batch_size=200, prefetch=0), 1)[: len(own)]


def test_a_run_needs_consent_to_new_weights_and_a_new_source(run_dir):
    seen = loop(run_dir, stream({"a": 1, "b": 1}), steps=9, stop_at=3).seen
    more = stream({"a": 1, "b": 0, "c": 3})
    with pytest.raises(jr.Refused, match=r"data\.train\.b\.weight: 1\.0 -> 0\.0"):
        loop(run_dir, more, steps=9)
    with pytest.raises(jr.Refused, match="the source b is gone"):
        loop(run_dir, stream({"a": 1}), steps=9, allow_change=["data.train"])
    loop(run_dir, more, steps=9, allow_change=["data.train"], crash_at=6)
    seen += loop(run_dir, more, steps=9).seen
    assert collections.Counter(x // 10_000 for x in seen[-1]) == {0: 2, 2: 6}
    own = by_source(list(itertools.chain(*seen)))["a"]
    assert own == take(stream({"a": 1}), 9)[: len(own)]
    for step, ids in enumerate(seen, 1):
        assert [FIRST[row["source"]] + row["record"] for row in records(run_dir, step).rows] == ids
    for unused in ("moved.txt", "d=moved.txt", "a="):
        with pytest.raises(jr.Refused, match="NAME is one of a, b"):
            records(run_dir, 1, [unused])


def test_skipped_batches_of_a_mixture_stay_skipped(run_dir, tmp_path):
    mixed = stream({"a": 1, "b": 2})
    seen = loop(run_dir, mixed, steps=6, every_steps=2, keep_last=None).seen
    fork(run_dir, tmp_path / "new", 2, ["4:5"])
    with pytest.raises(jr.Refused, match="still ahead"):
        loop(tmp_path / "new", stream({"a": 1, "b": 1}), steps=4, allow_change=["data.train"])
    assert loop(tmp_path / "new", mixed, steps=4).seen == [seen[2], seen[5]]


def test_batches_are_skipped_only_under_the_weights_that_they_came_with(run_dir, tmp_path):
    options = {"steps": 8, "every_steps": 2, "keep_last": None, "allow_change": ["data.train"]}
    loop(run_dir, stream({"a": 3, "b": 1}), stop_at=4, **options)
    seen = loop(run_dir, stream({"a": 1, "b": 3}), **options).seen
    with pytest.raises(jr.Refused, match="weights changed between"):
        fork(run_dir, tmp_path / "new", 2, ["6:7"])
    fork(run_dir, tmp_path / "new", 4, ["6:7"])
    assert loop(tmp_path / "new", stream({"a": 1, "b": 3}), **options).seen[:2] == seen[::3]


def test_a_transform_draws_the_same_whatever_else_is_mixed_in():
    def noisy(record, generator):
        return {"id": record["id"] + generator.integers(100) * 100_000}

    alone = take(stream({"c": 1}, transform=noisy), 2)
    mixed = take(stream({"a": 1, "c": 1}, transform=noisy), 4)
    assert [x for x in mixed if x % 100_000 >= FIRST["c"]] == alone


def test_types_are_those_of_the_whole_mixture():
    sources = {"a": {"x": np.ones(3, "uint8")}, "b": {"x": np.full(3, 300, "uint16")}}
    mixed = jr.Stream(jr.Mixture(sources, {"a": 1, "b": 1}), batch_size=1)
    assert {batch["x"].dtype.name for batch in itertools.islice(mixed, 4)} == {"uint16"}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: stream({"a": 1}, epochs=2), "no epochs of its own"),
        (lambda: stream({"a": 0}), "above 0"),
        (lambda: stream({"a": float("nan")}), "0 or more"),
        (lambda: jr.Mixture({"a": {}}, {"b": 1}), "same names"),
        (
            lambda: jr.Stream(
                jr.Mixture({"a": {"x": [1]}, "b": {"y": [1]}}, {"a": 1, "b": 1}), batch_size=1
            ),
            "must be alike",
        ),
    ],
)
def test_what_is_no_mixture_is_refused(make, words):
    with pytest.raises(jr.Refused, match=words):
        make()
