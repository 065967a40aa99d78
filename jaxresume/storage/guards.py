"""Checks that run before every try to change a file or an object.

A lease adds such a check, so that a retry or a long deletion stops once the lease is lost.
"""

import os
from collections.abc import Callable

# Each is called with the path's `full_name`, and may raise.
active: list[Callable[[str], None]] = []


def check(path: str | os.PathLike[str]) -> None:
    for guard in tuple(active):
        guard(full_name(path))


def full_name(path: str | os.PathLike[str]) -> str:
    name = os.fspath(path)
    return name.rstrip("/") if "://" in name else os.path.abspath(name)
