"""From the files, folders and globs that a user names to the files to read, in order."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxresume.data.tokens.store import sha256
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import bucket, copies
from jaxresume.storage.files import reading

Kind = Literal["text", "jsonl", "parquet"]

_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_KINDS: dict[str, Kind] = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}


@dataclass(frozen=True)
class Input:
    name: str
    path: Path
    kind: Kind
    size: int
    sha256: str


def find_inputs(names: Sequence[str], out: Path) -> list[Input]:
    """In the order named; within a folder or a glob, by path. Nothing below `out` counts."""
    found: dict[Path, str] = {}
    for name in names:
        for shown, path in _in_bucket(name) if bucket.holds(name) else _on_disk(name, out):
            if (real := path.resolve()) in found:
                log.warning(f"{shown} is named more than once, and is read once")
            found.setdefault(real, shown)
    return [_describe(shown, path) for path, shown in found.items()]


def _on_disk(name: str, out: Path) -> list[tuple[str, Path]]:
    path, out = Path(os.path.expanduser(name)), out.resolve()
    if path.exists() and not path.is_dir():
        return [(name, path)]
    pattern = os.path.join(glob.escape(str(path)), "**") if path.is_dir() else str(path)
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)))
    names = [str(at) for at in matches if not (at.is_dir() or at.resolve().is_relative_to(out))]
    if path.is_dir():
        names = _data_among(names, name)
    if not names:
        where = "" if path.is_absolute() else f" (relative paths start from {Path.cwd()})"
        raise Refused(f"No such file or folder: {name}{where}.")
    return [(each, Path(each)) for each in names]


def _in_bucket(name: str) -> list[tuple[str, Path]]:
    with reading(name):
        alone = None if name.endswith("/") else bucket.find(name)
        objects = {found.url: found for found in ([alone] if alone else copies.matching(name))}
    if not objects:
        raise Refused(f"No such file or folder: {name}.")
    urls = list(objects) if alone or glob.has_magic(name) else _data_among(list(objects), name)
    return list(zip(urls, copies.fetch([objects[url] for url in urls]), strict=True))


def _data_among(names: list[str], folder: str) -> list[str]:
    """A plain .json file in a folder describes the data more often than it holds any."""
    data = [name for name in names if _suffix(name) in _KINDS and name[-5:].lower() != ".json"]
    if not data:
        raise Refused(
            f"The folder {folder} has no .txt, .jsonl or .parquet files. To read other files, "
            f"name them with a glob, such as '{os.path.join(folder, '**', '*.md')}'."
        )
    if others := sorted(set(names) - set(data)):
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        log.warning(f"left out {others[0]}{more}: not .txt, .jsonl or .parquet")
    return data


def _suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in _COMPRESSED else suffix


def _describe(name: str, path: Path) -> Input:
    if not path.is_file():
        raise Refused(f"{name} is a pipe, a device or a broken link. Save the text to a file.")
    return Input(name, path, _KINDS.get(_suffix(name), "text"), path.stat().st_size, sha256(path))
