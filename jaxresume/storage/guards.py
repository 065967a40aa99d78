"""Checks that run before every try to change a file or an object.

A lease adds one. So a retry, or a long deletion, ends when the right to write does.
"""

import os
from collections.abc import Callable

# Each is shown the path's `full_name`, and may raise.
active: list[Callable[[str], None]] = []


def check(path: str | os.PathLike[str]) -> None:
    for guard in tuple(active):
        guard(full_name(path))


def full_name(path: str | os.PathLike[str]) -> str:
    name = os.fspath(path)
    return name.rstrip("/") if "://" in name else os.path.abspath(name)
