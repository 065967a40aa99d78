"""From the files, folders and globs that a user names to the files to read, in order."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxresume.data.paths import files_below, find_files
from jaxresume.data.prepare import kinds
from jaxresume.data.prepare.kinds import Kind
from jaxresume.data.tokens.store import sha256
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import copies
from jaxresume.storage.files import is_local


@dataclass(frozen=True)
class Input:
    name: str
    path: Path
    kind: Kind
    size: int
    sha256: str


def find_inputs(
    names: Sequence[str], out: Path, field: str | None, document: str | None
) -> list[Input]:
    """In the order named; within a folder or a glob, by path. Nothing below `out` counts."""
    found: dict[Path, str] = {}
    for name in names:
        for shown, path in _on_disk(name, out) if is_local(name) else _copied(name):
            if (real := path.resolve()) in found:
                log.warning(f"{shown} is named more than once, and is read once")
            found.setdefault(real, shown)
    inputs, warnings = [], []
    for path, name in found.items():
        if not path.is_file():
            raise Refused(f"{name} is a pipe, a device or a broken link. Save the text to a file.")
        kind, warning = kinds.kind_of(name, path, field, document)
        inputs.append(Input(name, path, kind, path.stat().st_size, sha256(path)))
        if warning:
            warnings.append(warning)
    if warnings:
        others = f" ({len(warnings) - 1} more files are like it.)" if len(warnings) > 1 else ""
        log.warning(warnings[0] + others)
    return inputs


def first_and_count(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _on_disk(name: str, out: Path) -> list[tuple[str, Path]]:
    path, out = Path(os.path.expanduser(name)), out.resolve()
    if path.exists() and not path.is_dir():
        return [(name, path)]
    matches, doubt = find_files(name) if not path.is_dir() else (files_below(path), None)
    if doubt:
        log.warning(doubt)
    names = [str(at) for at in matches if not at.resolve().is_relative_to(out)]
    if path.is_dir():
        names = _data_among(names, name)
    if not names:
        where = "" if path.is_absolute() else f" (relative paths start from {Path.cwd()})"
        raise Refused(f"No such file or folder: {name}{where}.")
    return [(each, Path(each)) for each in names]


def _copied(name: str) -> list[tuple[str, Path]]:
    named, alone = copies.named_by(name)
    objects = {found.path: found for found in named}
    urls = list(objects) if alone or glob.has_magic(name) else _data_among(list(objects), name)
    return list(zip(urls, copies.fetch([objects[url] for url in urls]), strict=True))


def _data_among(names: list[str], folder: str) -> list[str]:
    """Beside other data, a table or a plain .json file more often describes it than holds any."""
    plain_json = [name for name in names if name.lower().endswith(".json")]
    tables = [name for name in names if kinds.suffix(name) in kinds.TABLE_SUFFIXES]
    usual = [
        name
        for name in names
        if kinds.suffix(name) in (".txt", *kinds.RECORD_SUFFIXES) and name[-5:].lower() != ".json"
    ]
    choices = {".txt, .jsonl or .parquet": usual, ".csv or .tsv": tables, ".json": plain_json}
    for suffixes, data in choices.items():
        if data:
            if others := sorted(set(names) - set(data)):
                log.warning(
                    f"left out {first_and_count(others)}: not {suffixes}. "
                    "To read such files, name them, or give a glob."
                )
            return data
    raise Refused(
        f"The folder {folder} has no .txt, .jsonl, .parquet, .csv, .tsv or .json files. To read "
        f"other files, name them with a glob, such as '{os.path.join(folder, '**', '*.md')}'."
    )
