"""An iterator's state as JSON, with every type kept and nothing pickled.

A value that JSON cannot hold becomes an object whose key "$" names its type. Only the types listed
here are ever built, so a stored state cannot make the reader run code.
"""

import base64
import collections
import json
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume.data import pytrees
from jaxresume.data.pipelines import tensors
from jaxresume.errors import Refused

Encoded = Any  # JSON values; until `as_json`, also bytes

_TAG = "$"
_PLAIN = {type(None), bool, int, str}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_WHAT_IS_STORED = (
    "Keep to numbers, strings, bytes, arrays and tensors, in lists, tuples, sets and dicts. For a "
    "NumPy generator, use its bit_generator.state; for a dataclass, dataclasses.asdict."
)


def encode(state: object) -> Encoded:
    """A deep copy of `state`. Raises `Refused` for a value that has no stored form."""
    try:
        return _encode(state)
    except _NotStorable as found:
        place = "".join(f"[{key!r}]" for key in reversed(found.keys))
        raise Refused(
            f"The pipeline's state cannot be saved: state{place} is {found}, and nothing is "
            f"pickled. {found.advice}"
        ) from None
    except RecursionError:
        raise Refused("The pipeline's state cannot be saved: it contains itself.") from None


def as_json(encoded: Encoded) -> Encoded:
    """Turn the bytes into base64. `encode` leaves that for later, as few states are ever saved."""
    return json.loads(json.dumps(encoded, default=lambda raw: base64.b64encode(raw).decode()))


def decode(stored: Encoded) -> Any:
    """A new copy of the state that `encode` was given, with or without `as_json` between."""
    if isinstance(stored, list):
        return [decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if _TAG not in stored:
        return {key: decode(item) for key, item in stored.items()}
    kind = stored[_TAG]
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(stored["items"]))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(stored["items"])))
    if kind not in _DECODERS:
        raise Refused(f"The pipeline's saved state holds a {kind!r}. Upgrade jaxresume to read it.")
    return _DECODERS[kind](stored)


class _NotStorable(Exception):
    def __init__(self, what: str, advice: str = _WHAT_IS_STORED) -> None:
        super().__init__(what)
        self.advice = advice
        self.keys: list[object] = []  # the way to it, from the inside out


def _encode(value: Any) -> Encoded:
    # By the exact type: a subclass, such as a named tuple or an enum, would come back as its base.
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: _inside(key, item) for key, item in value.items()}
    if kind is list:
        return _items(value)
    if kind is float:
        return value if math.isfinite(value) else {_TAG: "float", "value": repr(value)}
    if kind in _COLLECTIONS.values():
        return {_TAG: kind.__name__, "items": _items(value)}
    if kind in _MAPPINGS.values():
        pairs = [[_inside(key, key), _inside(key, item)] for key, item in value.items()]
        return {_TAG: kind.__name__, "items": pairs}
    if kind is collections.deque:
        return {_TAG: "deque", "items": _items(value), "maxlen": value.maxlen}
    if kind in (bytes, bytearray):
        return {_TAG: kind.__name__, "data": bytes(value)}
    return _encode_array(value)


def _inside(key: object, value: object) -> Encoded:
    try:
        return _encode(value)
    except _NotStorable as found:
        found.keys.append(key)
        raise


def _items(values: Any) -> list[Encoded]:
    if _PLAIN.issuperset(map(type, values)):  # such as a buffer of tokens
        return list(values)
    return [_inside(index, item) for index, item in enumerate(values)]


def _encode_array(value: Any) -> Encoded:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = _fields(np.asarray(jax.random.key_data(value)))
        return {_TAG: "jax key", "impl": str(jax.random.key_impl(value)), **data}
    if isinstance(value, jax.Array):
        return {_TAG: "jax array", **_fields(np.asarray(value))}
    if tensors.is_tensor(value):
        return {_TAG: "tensor", **_fields(pytrees.as_array(value, "A tensor"))}
    if isinstance(value, np.generic):
        return {_TAG: "scalar", **_fields(np.asarray(value))}
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        return {_TAG: "array", **_fields(value)}
    name = type(value).__name__
    for base in (dict, tuple, list, set, frozenset, int, float, str, bytes):
        if isinstance(value, base):
            raise _NotStorable(
                f"a {name}",
                f"A subclass of {base.__name__} would not come back as itself. Put "
                f"{base.__name__}(value) into the state, and build the {name} from that when the "
                "state is set.",
            )
    raise _NotStorable(f"a {name}")


def _fields(array: np.ndarray) -> dict[str, Encoded]:
    dtype = array.dtype
    if dtype.hasobject or dtype.names:
        raise _NotStorable(f"an array of the type {dtype}")
    # JAX's own types, such as bfloat16, have a name but no code.
    name = dtype.name if dtype.isbuiltin == 2 else dtype.str
    return {"dtype": name, "shape": list(array.shape), "data": array.tobytes()}


def _bytes(stored: Encoded) -> bytes:
    data: bytes | str = stored["data"]
    return data if isinstance(data, bytes) else base64.b64decode(data)


def _array(stored: Encoded) -> np.ndarray:
    return np.frombuffer(bytearray(_bytes(stored)), stored["dtype"]).reshape(stored["shape"])


def _tensor(stored: Encoded) -> object:
    if "torch" not in sys.modules:
        raise Refused(
            "The saved state of the pipeline holds PyTorch tensors, and this pipeline does not use "
            "PyTorch. Go on with the pipeline that the run began with."
        )
    return tensors.from_numpy(_array(stored))


_DECODERS: dict[str, Callable[[Encoded], object]] = {
    "float": lambda stored: float(stored["value"]),
    "deque": lambda stored: collections.deque(decode(stored["items"]), stored["maxlen"]),
    "bytes": _bytes,
    "bytearray": lambda stored: bytearray(_bytes(stored)),
    "array": _array,
    "scalar": lambda stored: _array(stored)[()],
    "tensor": _tensor,
    "jax array": lambda stored: jnp.asarray(_array(stored)),
    "jax key": lambda stored: jax.random.wrap_key_data(
        jnp.asarray(_array(stored)), impl=stored["impl"]
    ),
}
