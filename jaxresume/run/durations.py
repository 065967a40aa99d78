"""Durations as people write them: `0.5s`, `10m`, `1h30m`, `5 min`."""

import datetime
import math
import numbers
import re
from typing import Literal

from jaxresume.errors import Refused

Duration = str | float | datetime.timedelta

_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


def seconds(value: Duration, name: str) -> float:
    """A positive number of seconds. A bare number is seconds already."""
    total = math.nan
    if isinstance(value, datetime.timedelta):
        total = value.total_seconds()
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        total = float(value)
    elif isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", text := value.strip().lower()):
        parts = re.findall(_PART, text)
        total = sum(float(count) * _UNITS.get(unit, math.nan) for count, unit in parts)
    if not 0 < total < math.inf:
        raise Refused(f"{name} must be a duration such as 30s, 10m or 1h30m, not {value!r}.")
    return total


def seconds_or_auto(value: Duration, name: str) -> float | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return seconds(value, name)
    except Refused:
        raise Refused(
            f"{name} must be a duration such as 30s, 10m or 1h30m, or auto, not {value!r}."
        ) from None
