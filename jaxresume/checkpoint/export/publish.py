"""Make a file or a folder appear whole or not at all, on a disk or in a bucket."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

from jaxresume.checkpoint.reading import items
from jaxresume.errors import Refused
from jaxresume.storage import files, transfer
from jaxresume.storage.files import Path

# The files that make an Orbax checkpoint, a Hugging Face model or PEFT's adapters look complete.
_SEALS = (items.COMMITTED, "config.json", "adapter_config.json")


@contextlib.contextmanager
def publishing(target: Path, overwrite: bool) -> Iterator[Path]:
    """A local path to write to. If the block ends well, what is there becomes `target`."""
    _require_room(target, overwrite)
    files.make_folder(target.parent, parents=True)
    renames = files.store_for(target).renames
    beside = target.parent if renames else None
    with (
        files.writing(target),
        tempfile.TemporaryDirectory(".draft", f".{_plain_name(target)}.", beside) as scratch,
    ):
        draft = Path(scratch) / "new"
        yield draft
        _require_room(target, overwrite)  # Writing may have taken long.
        if not renames:
            _upload(draft, target)
        else:
            files.sync_below(draft.parent)
            _swap(draft, target)


def _plain_name(target: Path) -> str:
    """The start of its name, short in bytes and with nothing that TensorStore would misread."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", target.name[:100])


def _require_room(target: Path, overwrite: bool) -> None:
    if not overwrite and files.exists(target):
        raise Refused(f"{target} exists already. Choose another name, or give --overwrite.")


def _swap(draft: Path, target: Path) -> None:
    if not (os.path.isdir(draft) and files.exists(target)):
        files.move(draft, target)
        return
    old = draft.parent / "old"  # A rename replaces no folder that holds something.
    files.move(target, old)
    try:
        files.move(draft, target)
    finally:
        if not files.exists(target):
            files.move(old, target)


def _upload(draft: Path, target: Path) -> None:
    if not os.path.isdir(draft):
        transfer.copy_file(draft, target)
        return
    # A bucket has no rename, so the file that marks it complete is deleted first, written last.
    for seal in _SEALS:
        files.remove(target / seal)
    files.remove(target)
    order = {items.STEP_METADATA: -1, **dict.fromkeys(_SEALS, 1)}
    for name in sorted(files.sizes(draft), key=lambda name: order.get(name, 0)):
        transfer.copy_file(draft / name, target / name)
