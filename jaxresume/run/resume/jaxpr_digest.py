"""A digest of what a jaxpr computes.

Each value is known by the operation that makes it and by the digests of that operation's inputs.
So names, source locations, unused values and the order of independent lines do not count. Neither
does the placement of arrays on devices. The text of a lowered program has all of these in it.
"""

import dataclasses
import enum
import hashlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.debugging import DebugEffect, OrderedDebugEffect
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var  # type: ignore[attr-defined,unused-ignore]
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding
from jax.stages import Traced
from jax.tree_util import PyTreeDef

from jaxresume.checkpoint import leaves
from jaxresume.run.directory.step_record import Computation

# Raise this with any change that gives a jaxpr another digest. Older digests are then not compared.
VERSION = 1

_IDENTITIES = {"sharding_constraint", "layout_constraint", "reshard", "device_put", "name"}
_ONLY_PRINT = {"debug_callback", "debug_print"}
_PRINTS = (DebugEffect, OrderedDebugEffect)  # A loop or a branch has the effects of its body.
# Parameters and fields that hold names or places in the source, as those of Pallas kernels do.
_LABELS = {"name", "debug_info", "name_and_src_info", "origin", "metadata", "debug"}
_PLACEMENTS = (Sharding, Mesh, AbstractMesh, PartitionSpec)


def digest(traced: Traced) -> str:
    return _Walk(with_arrays=True).describe(_expanded(traced))


def summarise(traced: Traced) -> Computation:
    jaxpr, walk = _expanded(traced), _Walk(with_arrays=True)
    full = walk.describe(jaxpr)
    bare = _Walk(with_arrays=False).describe(jaxpr) if walk.arrays else full
    return Computation(full, bare, " ".join(sorted(walk.operations)))


def of_value(value: object) -> str:
    """The digest of plain data. An object that is not plain data counts by its presence alone."""
    return _hash(_Walk(with_arrays=True).describe(value))


def _expanded(traced: Traced) -> ClosedJaxpr:
    """Until this step of lowering, some operations hide what they compute in a Python object."""
    jaxpr: ClosedJaxpr = traced.lojax.jaxpr
    return jaxpr


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


class _Walk:
    def __init__(self, with_arrays: bool) -> None:
        self._with_arrays = with_arrays
        self.operations: set[str] = set()
        # These go by id. Each entry holds its object, so that the id is not given to another.
        self.arrays: dict[int, tuple[object, str]] = {}
        self._jaxprs: dict[int, tuple[object, str]] = {}

    def describe(self, value: object) -> str:
        """A text that is the same in every process, for any parameter of a primitive."""
        if value is None or isinstance(value, _PLACEMENTS):
            return "None"
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, int | float | complex | str | bytes | slice | np.generic | np.dtype):
            return str(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.describe, value))})"
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._function(value)
        if isinstance(value, Mapping):
            return self.describe({(key, self.describe(x)) for key, x in _unlabelled(value)})
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(self.describe, value)))}}}"
        return self._describe_object(value)

    def _describe_object(self, value: object) -> str:
        if isinstance(value, np.ndarray | jax.Array):
            return self._array(value)
        if isinstance(value, jax.core.AbstractValue):
            return f"{getattr(value, 'dtype', '')}{getattr(value, 'shape', '')}"
        if isinstance(value, PyTreeDef):  # The bounds of a slice of a reference are among its data.
            _, static = value.node_data() or (None, "leaf")
            return self.describe([static, value.children()])
        if isinstance(value, type):
            return value.__name__
        # A function here is a host callback, or a rule that tracing has applied already.
        if dataclasses.is_dataclass(value) and not callable(value):
            fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
            return type(value).__name__ + self.describe(fields)
        # JAX wraps an array that is a parameter, as of a foreign function, to make it hashable.
        wrapped = getattr(value, "val", None)
        return self._array(wrapped) if isinstance(wrapped, np.ndarray) else "object"

    def _function(self, function: Jaxpr | ClosedJaxpr) -> str:
        if id(function) not in self._jaxprs:
            jaxpr = getattr(function, "jaxpr", function)
            inputs = [f"input {at} {self.describe(x.aval)}" for at, x in enumerate(jaxpr.invars)]
            outputs, effects = self._follow(function, inputs, "")
            self._jaxprs[id(function)] = function, _hash(f"{outputs}{effects}")
        return self._jaxprs[id(function)][1]

    def _follow(
        self, function: Jaxpr | ClosedJaxpr, inputs: Sequence[str], effects: str
    ) -> tuple[list[str], str]:
        """The digests of the outputs, and one of all writes to references and other effects."""
        jaxpr = getattr(function, "jaxpr", function)
        known: dict[Var, str] = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {x: f"constant {at}" for at, x in enumerate(jaxpr.constvars)}
        constants = map(self.describe, getattr(function, "consts", ()))
        known |= zip(jaxpr.constvars, constants, strict=False)

        def read(atom: Var | Literal) -> str:
            return self._literal(atom) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results, effects = self._apply(equation, [*map(read, equation.invars)], effects)
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)], effects

    def _apply(self, equation: JaxprEqn, inputs: list[str], effects: str) -> tuple[list[str], str]:
        name, count = equation.primitive.name, len(equation.outvars)
        if name == "jit":
            return self._follow(equation.params["jaxpr"], inputs, effects)
        if name in _IDENTITIES or name in _ONLY_PRINT:
            return inputs[:count], effects
        self.operations.add(name)
        parameters = [(key, self.describe(x)) for key, x in _unlabelled(equation.params)]
        has_effects = any(not isinstance(effect, _PRINTS) for effect in equation.effects)
        earlier = effects if has_effects else ""
        made = _hash(f"{name}{sorted(parameters)}{inputs}{earlier}")
        return [f"{made}.{at}" for at in range(count)], made if has_effects else effects

    def _literal(self, literal: Literal) -> str:
        value, dtype = literal.val, getattr(literal.aval, "dtype", None)
        is_number = isinstance(value, int | float | complex | np.generic)
        return self.describe(np.asarray(value).astype(dtype) if is_number else value)

    def _array(self, array: np.ndarray | jax.Array) -> str:
        outline = f"{array.dtype}{array.shape}"
        if not array.ndim or not jnp.issubdtype(array.dtype, jnp.inexact):
            return outline + _content(array)
        if id(array) not in self.arrays:
            self.arrays[id(array)] = array, _content(array) if self._with_arrays else ""
        return outline + self.arrays[id(array)][1]


def _unlabelled(values: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(key, value) for key, value in values.items() if key not in _LABELS]


def _content(array: np.ndarray | jax.Array) -> str:
    if isinstance(array, jax.Array):
        if not (array.is_fully_addressable or array.is_fully_replicated):
            return ""
        array = jax.random.key_data(array) if leaves.is_key(array) else array
    if not array.dtype.itemsize or array.dtype == object:
        return ""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return hashlib.sha256(content.data).hexdigest()[:16]
