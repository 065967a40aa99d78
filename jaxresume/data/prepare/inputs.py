"""From the files, folders and globs that a user names to the files to read, in order."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxresume.data.prepare import kinds
from jaxresume.data.prepare.kinds import Kind
from jaxresume.data.tokens.store import sha256
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage.inputs import match
from jaxresume.storage.paths import lies_in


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
        for shown, path in _files_of(name, out):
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


def _files_of(name: str, out: Path) -> list[tuple[str, Path]]:
    """Each file's name as it is shown, and its path on this machine."""
    path = Path(os.path.expanduser(name))
    if path.exists() and not path.is_dir():
        return [(name, path)]
    found = match(name)
    if found.doubt:
        log.warning(found.doubt)
    names = [each for each in found.names if not lies_in(each, out)]
    if found.is_folder:
        names = _data_among(names, name)
    if not names:
        where = "" if path.is_absolute() else f" (relative paths start from {Path.cwd()})"
        raise Refused(f"No such file or folder: {name}{where}.")
    return list(zip(names, found.fetch(names), strict=True))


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
