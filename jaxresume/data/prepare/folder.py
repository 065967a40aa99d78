"""The folder that --out names: whether it may be used, its lock, and its errors."""

import contextlib
from collections.abc import Iterator

from jaxresume.data.tokens import manifest
from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import files, lock
from jaxresume.storage.files import Path

# In a store of parts: the folder of a part's lock and bookmark, and the marker of a refused input.
UNFINISHED, REFUSED = "unfinished-", "refused-"
# What a file system or a file manager puts into a new volume or folder, beside hidden files.
_SYSTEM_NAMES = {
    "lost+found",
    "System Volume Information",
    "$RECYCLE.BIN",
    "#recycle",
    "#snapshot",
    "@eaDir",
    "desktop.ini",
    "Thumbs.db",
}


def splits(out: Path, eval_fraction: float) -> list[Path]:
    return [out / manifest.TRAIN, out / manifest.EVAL] if eval_fraction else [out]


def require_free(out: Path, for_parts: bool) -> None:
    """Refuse `out` unless it is new, empty or a token store."""
    if files.find(out):
        raise Refused(f"{out} is a file. Give --out a new or empty folder.")
    hidden = (".", UNFINISHED, REFUSED) if for_parts else (".",)
    names = {name for name in files.names(out) if not name.startswith(hidden)}
    others = sorted(names - {*_SYSTEM_NAMES, *lock.NAMES, f"{manifest.REQUEST}.draft"})
    # Another part may be writing its first files during the listing. It writes the request first.
    if others and not files.find(out / manifest.REQUEST):
        raise Refused(
            f"{out} holds other files, such as {others[0]}. Give --out a new or empty folder."
        )


def made_otherwise(out: Path, how: str) -> Refused:
    return Refused(
        f"{out} holds a token store made with {how}. Nothing was changed. "
        "Give another --out, or delete the folder."
    )


@contextlib.contextmanager
def locked(folder: Path, what: str) -> Iterator[lock.Lock]:
    files.make_folder(folder, parents=True)
    try:
        held = lock.Lock(folder)
    except Refused:
        if holder := lock.holder(folder):
            raise Refused(f"{what} is being prepared by {holder}. Wait for it to end.") from None
        raise
    try:
        held.sign()
        yield held
    finally:
        held.release()


@contextlib.contextmanager
def write_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SaveFailed) as error:
        cause = error.__cause__ if isinstance(error, SaveFailed) else error
        reason = getattr(cause, "strerror", None) or str(error).rstrip(".")
        raise SaveFailed(
            f"Could not write to {out}: {reason}. Fix the cause and run the same command again: "
            "it continues from the last save."
        ) from error
