import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxresume as jr

# Checkpoints hold positions in these orders. A change here would resume old runs wrongly.
GOLDEN = {
    (10, 0, 0): [6, 1, 5, 7, 9],
    (10, 0, 1): [4, 7, 5, 3, 8],
    (10, 1, 0): [0, 5, 8, 3, 4],
    (4096, 3, 2): [3738, 1437, 3725, 313, 1456],
    (4097, 3, 2): [2004, 1882, 1011, 2893, 3618],
    (65537, 7, 1): [17562, 26550, 56301, 29153, 12458],
    (10**12, 2**40, 10**6): [736629407755, 471643990908, 330840356662, 242811069600, 221979375730],
}


def order(size, seed=0, epoch=0):
    return jr.IndexSampler(size, seed).indices(epoch, np.arange(size))


@pytest.mark.parametrize(("size", "seed", "epoch"), GOLDEN)
def test_the_order_is_frozen(size, seed, epoch):
    found = jr.IndexSampler(size, seed).indices(epoch, [0, 1, 2, 3, size - 1])
    assert found.tolist() == GOLDEN[size, seed, epoch]


@given(st.integers(1, 20_000), st.integers(0, 2**64), st.integers(0, 10**9))
def test_any_epoch_is_a_permutation(size, seed, epoch):
    assert np.array_equal(np.sort(order(size, seed, epoch)), np.arange(size))


@pytest.mark.parametrize("size", [2**bits + d for bits in (1, 12, 13, 16, 20) for d in (-1, 0, 1)])
def test_sizes_around_powers_of_two_are_permutations(size):
    assert np.array_equal(np.sort(order(size)), np.arange(size))


@given(st.integers(10**6, 10**12), st.integers(0, 2**32), st.floats(0, 1))
def test_a_stretch_of_a_huge_order_has_no_repeat_and_can_be_read_in_any_pieces(size, seed, where):
    sampler, offsets = jr.IndexSampler(size, seed), np.arange(3000) + int(where * (size - 3000))
    records = sampler.indices(1, offsets)
    assert len(set(records.tolist())) == 3000
    assert 0 <= records.min() < size / 50 < size * 0.98 < records.max() < size
    assert np.array_equal(sampler.indices(1, offsets[::-7]), records[::-7])


def test_memory_does_not_grow_with_size():
    tracemalloc.start()
    jr.IndexSampler(10**12).indices(5, np.arange(1000) + 10**11)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200_000


@pytest.mark.parametrize("size", [4000, 5000, 65_537, 500_000])
def test_orders_are_unrelated_to_each_other_and_to_their_own_neighbours(size):
    orders = [order(size, seed, epoch) for seed, epoch in [(7, 1), (8, 0), (7, 0), (1, 7)]]
    shifted = [np.roll(orders[0], lag) for lag in (1, 2, 64)]
    correlations = np.corrcoef([*orders, *shifted, np.arange(size)]) - np.eye(8)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(size)


@pytest.mark.parametrize("size", [3, 4, 4100])
def test_each_pair_of_records_is_as_likely_to_lead(size):
    sampler, bins = jr.IndexSampler(size), min(size, 4)
    pairs = np.array([sampler.indices(epoch, [0, 1]) for epoch in range(2400)]) * bins // size
    counts = np.bincount(pairs[:, 0] * bins + pairs[:, 1])
    counts = counts[counts > 0]
    assert len(counts) == (16 if size > 4 else size * (size - 1))
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 40


def test_unshuffled_is_the_identity_and_shapes_are_kept():
    offsets = np.arange(6).reshape(2, 3)
    assert np.array_equal(jr.IndexSampler(9, shuffle=False).indices(4, offsets), offsets)
    assert jr.IndexSampler(9000).indices(0, 5).shape == ()
    assert jr.IndexSampler(9000).indices(0, []).shape == (0,)


@pytest.mark.parametrize(
    ("size", "epoch", "offsets"),
    [(0, 0, [0]), (5, -1, [0]), (5, 0, [5]), (5, 0, [-1]), (5, 0, [0.5]), (2.5, 0, [0])],
)
def test_impossible_requests_are_refused(size, epoch, offsets):
    with pytest.raises(jr.Refused):
        jr.IndexSampler(size).indices(epoch, offsets)
