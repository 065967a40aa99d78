"""From the files, folders and globs that a user names to the files to read, in order."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxresume.data.prepare import json_records, kinds
from jaxresume.data.prepare.fields import DEFAULT_FIELD
from jaxresume.data.prepare.kinds import Kind
from jaxresume.data.prepare.lines import HEAD_BYTES, read_head
from jaxresume.data.prepare.workers import in_workers
from jaxresume.errors import Error, Refused
from jaxresume.messages import log
from jaxresume.storage import files, paths
from jaxresume.storage.inputs import match
from jaxresume.storage.store import File, PathLike
from jaxresume.storage.streams import Readable, several_at_once

# The first bytes of objects are kept in memory, up to this total, to save a second request.
_KEPT_BYTES = 2**25
_FILES_IN_A_JOB = 256
_BYTES_IN_A_JOB = 2**24


@dataclass(frozen=True)
class Named:
    """A file to read, with the bytes of it that this process is to tokenize."""

    name: str  # as it is shown
    file: File
    share: range

    @property
    def is_whole(self) -> bool:
        return len(self.share) == self.file.size


@dataclass(frozen=True)
class Input(Named):
    """A file to read, with what `examine` found out about it."""

    content: Readable
    kind: Kind
    json_shape: json_records.Shape
    sha256: str | None
    warning: str | None


def list_inputs(names: Sequence[str], out: PathLike) -> list[Named]:
    """The files of `names` in order, with a folder or a glob sorted by path and without `out`."""
    found: dict[str, Named] = {}
    for name in names:
        for shown, file in _files_of(name, out):
            if (real := os.fspath(paths.real(file.path))) in found:
                log.warning(f"{shown} is named more than once, and is read once")
            found.setdefault(real, Named(shown, file, range(file.size)))
    return list(found.values())


def examine(
    listed: Sequence[Named], field: str | None, document: str | None, checksums: bool, workers: int
) -> Iterator[Input]:
    """Find out what each file holds. With `checksums`, each is read to its end."""

    def examine_one(named: Named) -> Input | Error:
        try:
            return _examine(named, field, document, checksums)
        except Error as error:
            return error

    def examine_some(some: Sequence[Named]) -> list[Input | Error]:
        return [examine_one(named) for named in some]

    if any(Readable(named.file).makes_requests for named in listed):
        results = several_at_once(examine_some, ([named] for named in listed))
    else:
        results = in_workers(examine_some, _jobs(listed), workers, lambda some: some[0].name)
    kept, warnings = 0, []
    with contextlib.closing(results):
        for found in itertools.chain.from_iterable(results):
            if isinstance(found, Error):
                raise found
            if (kept := kept + min(found.file.size, HEAD_BYTES)) > _KEPT_BYTES:
                found.content.forget_start()
            warnings += [found.warning] if found.warning else []
            yield found
    if warnings:
        others = f" ({len(warnings) - 1} more files are like it.)" if len(warnings) > 1 else ""
        log.warning(warnings[0] + others)


def first_and_count(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _jobs(listed: Sequence[Named]) -> Iterator[list[Named]]:
    job, size = [], 0
    for named in listed:
        job.append(named)
        if (size := size + named.file.size) >= _BYTES_IN_A_JOB or len(job) == _FILES_IN_A_JOB:
            yield job
            job, size = [], 0
    if job:
        yield job


def _examine(named: Named, field: str | None, document: str | None, checksum: bool) -> Input:
    name, content = named.name, Readable(named.file)
    kind: Kind = "parquet"
    shape: json_records.Shape = "lines"
    sha256 = warning = None
    with files.reading(content.path):
        if kinds.suffix(name) != ".parquet":
            content.keep_start(HEAD_BYTES)
        if not kinds.is_parquet(name, content):
            head = read_head(content, name)
            kind, warning = kinds.kind_of_text(name, head, field, document)
            if kind == "jsonl":
                wanted = DEFAULT_FIELD if field is None else field
                shape = json_records.shape_of(content, name, head, wanted)
        if checksum:
            with content.open() as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return Input(name, named.file, named.share, content, kind, shape, sha256, warning)


def _files_of(name: str, out: PathLike) -> list[tuple[str, File]]:
    """Each file, with its name as it is shown."""
    path = Path(os.path.expanduser(name))
    if path.exists() and not path.is_dir():
        return [(name, _local_file(name, path))]
    found = match(name)
    if found.doubt:
        log.warning(found.doubt)
    names = [each for each in found.names if not paths.lies_in(each, out)]
    if found.is_folder:
        names = _data_among(names, name)
    if not names:
        where = "" if path.is_absolute() else f" (relative paths start from {Path.cwd()})"
        raise Refused(f"No such file or folder: {name}{where}.")
    objects = found.objects or {}
    return [(each, objects.get(each) or _local_file(each, each)) for each in names]


def _local_file(name: str, path: PathLike) -> File:
    if (file := files.find(path)) is None:
        raise Refused(f"{name} is a pipe, a device or a broken link. Save the text to a file.")
    return file


def _data_among(names: list[str], folder: str) -> list[str]:
    """Those of a folder's files that are likely to be its data."""
    # Next to other data, a table or an uncompressed .json file is usually metadata.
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
