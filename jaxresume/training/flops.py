"""The floating-point operations in a function's matrix products and convolutions.

XLA's own cost analysis counts a loop's body once, so it would miss all microbatches but one.
"""

import math
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params


def count(jaxpr: Jaxpr) -> int:
    return sum(map(_of, jaxpr.eqns))


def _of(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        shape = equation.invars[0].aval.shape
        terms = math.prod(shape[axis] for axis in params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        terms //= math.prod(params["lhs_dilation"])
    else:
        inner = [count(jaxpr) for jaxpr in jaxprs_in_params(params)]
        return int(max(inner) if name == "cond" else _repeats(name, params) * sum(inner))
    return int(2 * terms * equation.outvars[0].aval.size)


def _repeats(name: str, params: dict[str, Any]) -> int:
    """How often an operation runs its body. A count that depends on values is taken as 1."""
    if name == "scan":
        return int(params["length"])
    if name == "shard_map":
        return math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    if name == "pallas_call":
        return math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))
    return 1
