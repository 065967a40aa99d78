import itertools
import json

import grain
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxresume as jr
from jaxresume.data.cursor import Batching, Cursor
from jaxresume.data.digest import as_text, row_digests
from tests.support.loops import make_stream

TAILS = ["pad", "drop", "carry"]


def real(batches):
    return [batch["id"][batch["example_mask"]].tolist() for batch in batches]


def epoch_order(size, epoch, seed=0):
    return jr.IndexSampler(size, seed).indices(epoch, np.arange(size)).tolist()


class Counting:
    def __init__(self, size):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        self.read.append(number)
        return {"id": number}


def test_it_is_a_grain_dataset_that_composes():
    stream = make_stream(epochs=1, shuffle=False)
    assert isinstance(iter(stream), grain.DatasetIterator)
    assert list(stream.map(lambda batch: int(batch["example_mask"].sum()))) == [4, 4, 2]


@given(st.integers(1, 40), st.integers(1, 12), st.sampled_from(TAILS), st.integers(1, 4))
def test_each_tail_reads_the_samplers_order(size, batch_size, tail, epochs):
    assume(tail != "drop" or size >= batch_size)
    batches = list(make_stream(size, batch_size=batch_size, tail=tail, epochs=epochs, seed=5))
    kept = size - size % batch_size if tail == "drop" else size
    expected = [n for epoch in range(epochs) for n in epoch_order(size, epoch, 5)[:kept]]
    if tail == "carry":
        later = (n for epoch in itertools.count(epochs) for n in epoch_order(size, epoch, 5))
        expected += itertools.islice(later, -len(expected) % batch_size)
    assert list(itertools.chain(*real(batches))) == expected
    assert {batch["id"].shape for batch in batches} == {(batch_size,)}
    assert len(batches) == Batching(size, batch_size, tail, epochs).steps_left(Cursor())


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("prefetch", "readers"), [(0, 1), (16, 3)])
def test_the_state_is_what_was_consumed_at_any_prefetch_depth_or_reader_count(
    tail, prefetch, readers
):
    expected = real(make_stream(tail=tail))
    iterator = iter(make_stream(tail=tail, prefetch=8))
    for done in range(len(expected) + 1):
        stream = jr.Stream(
            Counting(10), batch_size=4, epochs=3, tail=tail, prefetch=prefetch, readers=readers
        )
        resumed = iter(stream)
        resumed.set_state(json.loads(json.dumps(iterator.get_state())))
        assert real(resumed) == expected[done:]
        next(iterator, None)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 5))
def test_another_batch_size_goes_on_from_the_next_unread_example(first, second, count):
    before, after = (
        iter(make_stream(23, batch_size=first)),
        iter(make_stream(23, batch_size=second)),
    )
    seen = real(itertools.islice(before, count))
    after.set_state(before.get_state())
    assert list(itertools.chain(*seen, *real(after))) == [
        n for epoch in range(3) for n in epoch_order(23, epoch)
    ]


def test_batches_that_straddle_the_samplers_blocks_are_whole():
    batches = real(make_stream(40_000, batch_size=7001, epochs=1))
    assert list(itertools.chain(*batches)) == epoch_order(40_000, 0)


def test_padding_is_varied_real_records():
    *_, last = make_stream(9, epochs=1)
    assert last["example_mask"].tolist() == [True, False, False, False]
    assert len(set(last["id"].tolist())) == 4


def test_a_resume_at_a_huge_position_reads_nothing_that_was_consumed():
    source = Counting(10**12)
    iterator = iter(jr.Stream(source, batch_size=4, prefetch=0))
    iterator.set_state(Cursor(3, 10**11, 0).to_state())
    batch = next(iterator)
    expected = jr.IndexSampler(10**12).indices(3, 10**11 + np.arange(4)).tolist()
    assert source.read == batch["id"].tolist() == expected


def noisy(record, generator):
    return {**record, "noise": generator.random()}


def noise_by_record(**options):
    batches = list(make_stream(12, transform=noisy, epochs=2, **options))
    ids, noise = (
        np.concatenate([b[key] for b in batches]).reshape(2, 12) for key in ("id", "noise")
    )
    return np.take_along_axis(noise, ids.argsort(), axis=1)


def test_a_transforms_generator_depends_on_seed_epoch_and_record_alone():
    noise = noise_by_record()
    assert np.array_equal(noise, noise_by_record(batch_size=3, readers=4, shuffle=False))
    assert len({*noise.flat, *noise_by_record(seed=1).flat}) == 48
    assert noise[1, 7] == 0.13503259473889762  # frozen, like the order


def test_a_transform_that_works_in_place_leaves_the_source_alone():
    def double(record, _):
        record["x"] *= 2
        return record

    for source in ([{"x": np.ones(2)}], {"x": np.ones((1, 2))}):
        batches = jr.Stream(source, batch_size=1, epochs=3, transform=double)
        assert [batch["x"].sum() for batch in batches] == [4, 4, 4]


@pytest.mark.parametrize("readers", [1, 2])
@pytest.mark.parametrize("kind", [StopIteration, SystemExit, KeyError])
def test_a_record_that_fails_names_itself_and_drops_nothing(kind, readers):
    def fail(record, _):
        if record["id"] == 6:
            raise kind
        return record

    iterator = iter(make_stream(transform=fail, shuffle=False, readers=readers))
    next(iterator)
    for _ in range(2):
        with pytest.raises((RuntimeError, KeyError), match="ecord 6"):
            next(iterator)
        assert iterator.get_state()["offset"] == 4


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"x": np.zeros(3), "y": np.zeros(4)}, {}, "x has 3, y has 4"),
        ({"x": np.zeros(0)}, {}, "empty"),
        ({"x": np.zeros(3)}, {"tail": "drop"}, "only 3 records"),
        ({"x": np.zeros(3)}, {"tail": "cary"}, "Did you mean carry"),
        ({"x": np.zeros(3)}, {"batch_size": 0}, "batch_size"),
        ({"example_mask": np.zeros(3)}, {}, "Rename"),
        ({1, 2}, {}, "dict of arrays"),
        ([{"x": [1]}, {"x": [1, 2]}], {}, "shape"),
        ([{"x": 1}, None], {}, "Record 1 is a NoneType"),
        (grain.MapDataset.source([{"x": 1}]).repeat(), {}, "no end"),
    ],
)
def test_bad_sources_are_refused(source, options, message):
    with pytest.raises(jr.Refused, match=message):
        next(iter(jr.Stream(source, **{"batch_size": 4, **options})))


@pytest.mark.parametrize("change", [{"offset": 10}, {"format": 2}, {"epoch": -1}])
def test_a_state_that_does_not_fit_is_refused(change):
    iterator = iter(make_stream())
    with pytest.raises(jr.Refused):
        iterator.set_state({**iterator.get_state(), **change})


def digest(batch, rows=None):
    rows = np.arange(len(batch["x"])) if rows is None else rows
    return int(row_digests({key: value[rows] for key, value in batch.items()}, rows).sum())


def test_a_batch_digest_is_frozen_and_adds_up_over_hosts():
    batch = {"x": np.arange(12, dtype=np.uint8).reshape(4, 3), "y": np.arange(4.0)}
    halves = digest(batch, np.array([0, 3])) + digest(batch, np.array([1, 2]))
    assert as_text(halves) == as_text(digest(batch)) == "d4d8a0df4cadf353"


def test_a_batch_digest_sees_every_bit_and_the_order_names_and_types():
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    flipped = [
        x.view(np.uint8) ^ np.packbits(one).reshape(4, 16) for one in np.eye(512, dtype=bool)
    ]
    variants = [x, x[::-1], x[:, ::-1], -x, x.view(np.int32), x.reshape(4, 2, 2)]
    variants += [raw.view(np.float32) for raw in flipped]
    assert len({digest({"x": variant}) for variant in variants}) == len(variants)
    assert digest({"x": x, "y": -x}) != digest({"x": -x, "y": x})
