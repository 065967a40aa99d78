"""The names of evaluation sets and of their metrics. A run's main set has the name ""."""

import re
from collections.abc import Container

RULE = "a name of letters, digits, _ and -"


def is_name(name: object) -> bool:
    """A dot would split an override's key, and a slash a metric's name."""
    return isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) is not None


def metric_of(name: str, metric: str) -> str:
    return f"{name}/{metric}" if name else metric


def set_of(metric: str, names: Container[str]) -> str:
    """Which of these sets a metric is from. One of the main set may have a slash of its own."""
    name, slash, _ = metric.partition("/")
    return name if slash and name in names else ""
