"""A ramp's batches, against a walk over single examples."""

import itertools
import random

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.cursor import Batching, Cursor
from jaxresume.data.ramp import Ramp
from jaxresume.errors import Refused

TAILS = ["pad", "drop", "carry"]
RAMP = {1: 2, 4: 6, 6: 4}


def size_at(table, step):
    return table[max(first for first in table if first <= step)]


def walk(records, table, tail, epochs, gaps=(), at=0, step=0):
    """Each batch, as the places of its examples. Places count on through the epochs."""
    while at < records * epochs:
        size, rest = size_at(table, step + 1), records - at % records
        places = range(at, at + (min(size, rest) if tail == "pad" else size))
        if tail == "drop" and rest < size:
            at += rest
        elif gaps and places[-1] >= gaps[0][0]:
            at, gaps = max(at, gaps[0][1]), gaps[1:]
        else:
            yield places
            at, step = places.stop, step + 1


def some_ramp(chance, largest):
    steps = [1, *sorted(chance.sample(range(2, 25), chance.randint(1, 4)))]
    table = {step: chance.randint(1, largest) for step in steps}
    return table if Ramp.of(table) else some_ramp(chance, largest)


def places_of(span, records):
    first = span.start.epoch * records + span.start.offset
    return range(first, first + span.examples)


@pytest.mark.parametrize("tail", TAILS)
def test_the_batches_and_the_steps_left_are_those_of_the_walk(tail):
    chance = random.Random(tail)
    for _ in range(500):
        records, epochs = chance.randint(2, 25), chance.randint(1, 6)
        table = some_ramp(chance, min(records, 9) if tail == "drop" else 9)
        firsts = sorted(chance.randrange(80) for _ in range(chance.randint(0, 3)))
        gaps = [(first, first + chance.randint(1, 15)) for first in firsts]
        at, step = chance.choice([(0, 0), (chance.randrange(20), chance.randrange(12))])
        expected = list(walk(records, table, tail, epochs, gaps, at, step))

        batching = Batching(records, table[max(table)], tail, epochs, Ramp.of(table))
        ahead = tuple((divmod(first, records), divmod(end, records)) for first, end in gaps)
        cursor = Cursor(*divmod(at, records), gaps=ahead, step=step)
        for made, places in enumerate(expected):
            assert batching.steps_left(cursor) == len(expected) - made
            span = batching.span(cursor)
            assert places_of(span, records) == places
            cursor = Cursor.from_state(span.end.to_state())
        assert (batching.span(cursor), batching.steps_left(cursor)) == (None, 0)


@pytest.mark.parametrize("tail", TAILS)
def test_batches_that_are_passed_over_have_their_own_sizes_and_are_no_steps(tail):
    chance = random.Random(tail)
    for _ in range(200):
        records, step, count = chance.randint(9, 25), chance.randint(1, 12), chance.randint(1, 9)
        table = some_ramp(chance, 9)
        *_, last_gone = itertools.islice(walk(records, table, tail, 99), step + count)
        batching = Batching(records, table[max(table)], tail, None, Ramp.of(table))
        *_, made = itertools.islice(batching.spans(Cursor(step=0)), step)
        cursor = batching.passing_over(made.end, count)
        assert (cursor.step, cursor.examples) == (step, made.end.examples)
        expected = next(walk(records, table, tail, 99, at=last_gone.stop, step=step))
        assert places_of(batching.span(cursor), records) == expected


def test_a_long_ramp_is_counted_without_walking_it():
    ramp = Ramp.of({1: 2, 10**9 + 1: 4})
    assert Batching(10**10, 4, "pad", 1, ramp).steps_left(Cursor(step=0)) == 3 * 10**9


def test_the_rows_through_a_step_are_the_sum_of_the_sizes():
    sums = itertools.accumulate((size_at(RAMP, step) for step in range(1, 9)), initial=0)
    assert [Ramp.of(RAMP).rows_through(step) for step in range(9)] == list(sums)


def ids(batches):
    return [batch["id"][batch["example_mask"]].tolist() for batch in batches]


def noisy(record, generator):
    return {"id": record["id"] * 1000 + generator.integers(1000)}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("options", [{}, {"transform": noisy, "readers": 3, "prefetch": 0}])
def test_a_stream_gives_the_examples_in_the_order_of_one_with_no_ramp(tail, options):
    source = {"id": np.arange(17)}
    order = np.ravel(ids(jr.Stream(source, batch_size=1, epochs=4, **options)))
    stream = jr.Stream(source, batch_size=4, batch_ramp=RAMP, epochs=3, tail=tail, **options)
    batches = list(stream)
    assert ids(batches) == [order[list(x)].tolist() for x in walk(17, RAMP, tail, 3)]
    assert [len(batch["id"]) for batch in batches[:7]] == [2, 2, 2, 6, 6, 4, 4]


def test_a_mixture_keeps_its_order_too():
    mixture = jr.Mixture(
        {"a": {"id": np.arange(7)}, "b": {"id": 100 + np.arange(9)}}, {"a": 1, "b": 3}
    )
    ramped = ids(itertools.islice(jr.Stream(mixture, batch_size=4, batch_ramp=RAMP), 7))
    assert list(map(len, ramped)) == [2, 2, 2, 6, 6, 4, 4]
    assert [list(itertools.chain(*ramped))] == ids([next(iter(jr.Stream(mixture, batch_size=26)))])


def test_a_batch_with_no_mask_stays_short_at_an_epochs_end():
    stream = jr.Stream((np.arange(17), np.arange(17)), batch_size=4, batch_ramp=RAMP, epochs=1)
    assert [len(x) for x, _ in stream] == [2, 2, 2, 6, 5]


def test_an_iterator_goes_on_from_its_state_at_every_step():
    stream = jr.Stream({"id": np.arange(17)}, batch_size=4, batch_ramp=RAMP, epochs=2)
    expected, batches = ids(stream), iter(stream)
    for made in range(len(expected)):
        other = iter(stream)
        other.set_state(batches.get_state())
        assert ids(other) == expected[made:]
        next(batches)


def test_only_a_ramp_adds_to_the_state_and_it_cannot_go_on_from_one_without():
    source = {"id": np.arange(17)}
    even = iter(jr.Stream(source, batch_size=4, batch_ramp={1: 4, 9: 4}))
    next(even)
    assert even.get_state() == {"format": 1, "epoch": 0, "offset": 4, "examples": 4}
    ramped = iter(jr.Stream(source, batch_size=4, batch_ramp=RAMP))
    with pytest.raises(Refused, match="does not say how many batches were read"):
        ramped.set_state(even.get_state())
    ramped = iter(jr.Stream(source, batch_size=4, batch_ramp=RAMP))
    ramped.set_state({**even.get_state(), "step": 3})
    assert len(next(ramped)["id"]) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_ramp": {1: 2, 4: 8}}, "batch_size is 4, but it must be the last size of batch_r"),
        ({"batch_ramp": [2, 4]}, "batch_ramp must give the batch size from each step on"),
        ({"batch_ramp": {1: 20, 4: 4}, "tail": "drop"}, "batch_ramp reaches 20, but there are"),
    ],
)
def test_a_stream_refuses_a_ramp_that_cannot_hold(options, message):
    with pytest.raises(Refused, match=message):
        jr.Stream({"id": np.arange(17)}, batch_size=4, **options)
