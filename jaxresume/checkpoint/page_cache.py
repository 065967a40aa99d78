"""Lets a save reuse the pages of the page cache that held the previous checkpoint.

A virtual machine may give free pages back to its host, and then they cost three times as much to
fill. Linux does that after two seconds, so the old pages are freed at the last moment.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from orbax.checkpoint._src.serialization import serialization

from jaxresume.storage import files
from jaxresume.storage.files import Path

_stock_hand_over = serialization.async_serialize_from_host
_to_drop: set[Path] = set()


@contextlib.contextmanager
def reusing(folder: Path) -> Iterator[None]:
    """Inside, the files below `folder` leave the page cache just before Orbax writes arrays."""
    _to_drop.add(folder)
    try:
        yield
    finally:
        _to_drop.discard(folder)


async def _hand_over(*arguments: Any, **options: Any) -> None:
    """Orbax hands all arrays to TensorStore side by side, and then commits them to the files."""
    await _stock_hand_over(*arguments, **options)
    for folder in list(_to_drop):
        _to_drop.discard(folder)
        files.store_for(folder).drop_from_memory(folder)


serialization.async_serialize_from_host = _hand_over
