"""The single numbers that a step logs and that an evaluation gives."""

import math
from collections.abc import Mapping

import numpy as np

from jaxresume.checkpoint import leaves
from jaxresume.errors import Refused


def scalars(values: Mapping[str, object]) -> dict[str, object]:
    for name, value in values.items():
        is_number = leaves.is_data(value) and not leaves.is_key(value)
        shape = getattr(value, "shape", ())
        if not is_number or math.prod(shape) != 1:
            found = f"has the shape {shape}" if is_number else f"is a {type(value).__name__}"
            raise Refused(f"{name} {found}, and only single numbers can be recorded.")
    return dict(values)


def as_numbers(values: Mapping[str, object]) -> dict[str, float | None]:
    """Python numbers, with None for those that JSON cannot hold."""
    numbers = {name: np.asarray(value).item() for name, value in values.items()}
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}
