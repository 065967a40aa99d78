"""An iterator's state comes back from JSON as it was, or is refused."""

import collections
import enum
import json
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.pipelines import states


def stored(state):
    return states.decode(
        json.loads(json.dumps(states.as_json(states.encode(state)), allow_nan=False))
    )


@pytest.mark.parametrize(
    "state",
    [
        None,
        {"b": 2**100, "a": [True, 0.1, -0.0, float("inf"), float("nan"), "\ud800"]},
        {1: "int", "1": "text", (1, 2): None, None: b"\xff\x00", 1.5: bytearray(b"x")},
        {"$": "tuple", "items": [1]},
        ([], (), {}, {3}, frozenset({(1,)}), collections.deque([1], 5)),
        collections.OrderedDict(b=1, a=collections.Counter("abb")),
        [np.int64(3), np.float32(0.1), np.bool_(True), np.zeros((0, 3)), np.array(5)],
        [np.arange(6, dtype=">i2").reshape(2, 3).T.copy(), np.array(["ab", "c"])],
        np.ones(3, jnp.bfloat16),
        np.random.default_rng(1).bit_generator.state,
        np.random.RandomState(1).get_state(),
        random.Random(1).getstate(),
    ],
    ids=lambda state: type(state).__name__,
)
def test_a_state_keeps_its_types_and_values(state):
    assert repr(stored(state)) == repr(state)
    assert repr(states.decode(states.encode(state))) == repr(state)


def test_jax_arrays_and_keys_come_back():
    key, array = stored((jax.random.key(3), jnp.arange(3)))
    assert key == jax.random.key(3)
    assert isinstance(array, jax.Array)
    assert array.tolist() == [0, 1, 2]


def test_the_copy_is_deep_and_its_arrays_can_be_written():
    state = {"buffer": [[1], np.zeros(2)]}
    copy = states.encode(state)
    state["buffer"][0].append(2)
    state["buffer"][1][:] = 1
    inner, array = states.decode(copy)["buffer"]
    array += 5
    assert (inner, array.tolist()) == ([1], [5, 5])


@pytest.mark.parametrize(
    "value",
    [
        np.random.default_rng(),
        np.array([None]),
        collections.namedtuple("Pair", "a b")(1, 2),
        enum.IntEnum("Color", "RED").RED,
        pickle.loads,
    ],
)
def test_what_would_need_pickle_is_refused_by_its_place(value):
    with pytest.raises(jr.Refused, match=r"state\['deep'\]\[1\] is a"):
        states.encode({"deep": [0, value]})


@pytest.mark.parametrize(
    ("value", "base"),
    [(collections.defaultdict(int), "dict"), (collections.namedtuple("Pair", "a")(1), "tuple")],
)
def test_a_subclass_is_told_how_to_convert(value, base):
    with pytest.raises(jr.Refused, match=rf"subclass of {base}.*Put {base}\(value\)"):
        states.encode([value])
