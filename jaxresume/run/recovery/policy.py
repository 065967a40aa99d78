"""`on_spike`, checked."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields

from jaxresume.errors import Refused, suggest, whole_number

_LEAST = {"window": 2, "skip_before": 0, "skip_after": 0, "limit": 0}


@dataclass(frozen=True)
class OnSpike:
    threshold: float = 6.0
    window: int = 100
    skip_before: int = 20
    skip_after: int = 20
    limit: int = 5


def as_policy(given: Mapping[str, float] | None) -> OnSpike | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise Refused(
            f"on_spike must be a mapping such as {{'threshold': 6}}, not {given!r}. {{}} takes the "
            "defaults, and None turns it off."
        )
    known = [each.name for each in fields(OnSpike)]
    for key in given:
        if key not in known:
            raise Refused(f"Unknown key {key!r} in on_spike. {suggest(str(key), known)}")
    threshold = given.get("threshold", OnSpike.threshold)
    is_number = isinstance(threshold, numbers.Real) and not isinstance(threshold, bool)
    if not (is_number and 0 < threshold < math.inf):
        raise Refused(f"on_spike's threshold must be a number above 0, not {threshold!r}.")
    counts = {
        key: whole_number(f"on_spike's {key}", given[key], least)
        for key, least in _LEAST.items()
        if key in given
    }
    return OnSpike(float(threshold), **counts)
