"""The snapshot's cost: how it grows with the number of leaves, and its room on a device."""

import gc
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxresume.checkpoint import snapshot
from tests.support.loops import loop

SHAPE = (4321,)
SIZE = 4 * 4321


def test_many_leaves_are_copied_by_a_few_small_programs(monkeypatch):
    programs, copy = set(), snapshot._copy

    def noting(arrays, room):
        programs.add(tuple(array.shape for array in arrays))
        return copy(arrays, room)

    monkeypatch.setattr(snapshot, "_copy", noting)
    monkeypatch.setattr(snapshot, "_ARRAYS_AT_ONCE", 8)
    tree = jax.device_put([np.full(1 + n % 2, n, np.int32) for n in range(200)])
    copied = snapshot.copy(tree, spare=snapshot.copy(tree))
    assert [leaf.tolist() for leaf in copied] == [leaf.tolist() for leaf in tree]
    assert (len(programs), max(map(len, programs))) == (3, 8)


class Card:
    """The memory of an accelerator, counted from the arrays of SHAPE that are really alive."""

    def __init__(self, monkeypatch, copies):
        self.limit, self.peak, self.snapshots = copies * SIZE / (1 - snapshot._HEADROOM), 0, 0
        copy = snapshot.copy

        def counted_copy(tree, spare=None):
            copied = copy(tree, spare)
            if isinstance(tree, dict) and "w" in tree:
                self.snapshots += 1
                self.stats(None)
            return copied

        monkeypatch.setattr(snapshot, "copy", counted_copy)
        monkeypatch.setattr(snapshot, "_memory_stats", self.stats)
        monkeypatch.setattr(snapshot, "_is_accelerator", lambda _: True)
        monkeypatch.setattr(snapshot, "_peaks", defaultdict(snapshot._Peak))

    def stats(self, _):
        whole = [x for x in jax.live_arrays() if x.shape == SHAPE and len(x.devices()) > 1]
        self.peak = max(self.peak, in_use := SIZE * len(whole))
        return {"bytes_in_use": in_use, "peak_bytes_in_use": self.peak, "bytes_limit": self.limit}


@pytest.fixture
def _no_collection():
    """A snapshot must be freed when its save ends, and not whenever Python next collects."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def train(run_dir, each=None):
    def state():
        return {"w": jnp.zeros(SHAPE), "count": jnp.int32(0)}

    loop(run_dir, state=state, steps=4, every_steps=1, each=each)


@pytest.mark.usefixtures("_no_collection")
@pytest.mark.parametrize(("copies", "snapshots"), [(2.1, 4), (1.9, 0)])
def test_with_room_for_one_snapshot_each_save_takes_it(run_dir, monkeypatch, copies, snapshots):
    card = Card(monkeypatch, copies)
    train(run_dir)
    assert card.snapshots == snapshots
    assert card.peak <= copies * SIZE


def test_a_loop_that_comes_to_need_the_room_gets_it(run_dir, monkeypatch):
    card = Card(monkeypatch, 2.1)

    def needs_more(run):
        if run.step == 3:
            card.peak = 2.2 * SIZE

    train(run_dir, needs_more)
    assert card.snapshots == 2
