"""`jr.Epochs`. test_libraries.py has it with torchdata and Hugging Face."""

import grain
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.tools.drill.reading import digests
from jaxresume.tools.drill.trace import first_fault_in_reading
from tests.support.loops import loop
from tests.support.pipelines import (
    Counting,
    assert_resumes_at_every_step,
    with_mask,
)


def shuffled(epoch):
    return grain.MapDataset.range(10).shuffle(seed=epoch).batch(4).map(with_mask)


def test_it_resumes_at_every_step():
    expected = [batch for epoch in range(3) for batch in shuffled(epoch)]
    assert_resumes_at_every_step(lambda: jr.Epochs(shuffled, 3), expected)


def test_a_run_stops_at_an_epochs_end_and_goes_on(run_dir):
    dataset = jr.Epochs(lambda epoch: Counting(2, rows=1, first=10 * epoch))
    assert loop(run_dir, dataset, stop_at=2).seen == [[0], [1]]
    assert loop(run_dir, dataset, steps=5).seen == [[10], [11], [20]]


SHARED = Counting()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Counting(),), "takes a function"),
        ((shuffled, 0), "epochs"),
        ((lambda _: None,), "cannot save its position"),
        ((lambda _: SHARED,), "the same Counting each time"),
        ((lambda epoch: Counting(1 - epoch),), "epoch 1 gives no batch"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(jr.Refused, match=message):
        list(jr.Epochs(*arguments))


def test_the_drills_reading_finds_a_fault_that_shows_only_later():
    class Reshuffling(Counting):
        def __init__(self):
            super().__init__(100, before=self.reshuffle)
            self.rng = np.random.default_rng(0)

        def reshuffle(self, number):
            drawn = self.rng.integers(1000)
            self.first = drawn if number > 40 else 0

    whole = list(digests(Reshuffling, []))
    assert first_fault_in_reading(whole, list(digests(Reshuffling, [])), []) is None
    assert first_fault_in_reading(whole, list(digests(Reshuffling, [5])), [5]).step == 41
