"""Checks that run before every try to change a file or an object.

A lease adds one. So a retry, or a long deletion, ends when the right to write does.
"""

import os
from collections.abc import Callable

# Each is shown the path, and may raise.
active: list[Callable[[str], None]] = []


def check(path: str | os.PathLike[str]) -> None:
    for guard in tuple(active):
        guard(os.fspath(path))
