"""From what a user names as data to a random-access source. Nothing here unpickles."""

import contextlib
import glob
import os
import re
import sys
import sysconfig
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import grain
import numpy as np

from jaxresume.data import formats, idx, tables, token_headers
from jaxresume.data.formats import Format
from jaxresume.data.joined import JoinedFiles
from jaxresume.data.mixture import Mixed, Mixture
from jaxresume.data.sources import WHOLE_UP_TO, Arrays, TextWindows, Windows
from jaxresume.data.tokens import source as tokens
from jaxresume.errors import ReadFailed, Refused, suggest, whole_number
from jaxresume.storage import bucket, copies
from jaxresume.storage.files import reading

Packing = Literal["windows", "documents"]

DEFAULT_SEQUENCE_LENGTH = 128
_ARRAY_RECORD = re.compile(r"\.array_?record(-\d+-of-\d+)?$")
_ARRAY_SUFFIXES = (".npy", ".npz")


def open_source(
    source: Any,
    sequence_length: int | None = None,
    packing: Packing = "windows",
    format: Format = "auto",
) -> Any:
    """A Grain random-access source for a dict of arrays, a path, or a source as it is."""
    one_of("packing", packing, get_args(Packing))
    one_of("format", format, get_args(Format))
    if isinstance(source, Mixture):
        members = {
            name: open_source(member, sequence_length, packing, source.formats.get(name, format))
            for name, member in source.sources.items()
        }
        if any(isinstance(member, Mixed) for member in members.values()):
            raise Refused("A mixture cannot hold a mixture. Multiply the weights out.")
        source = Mixed(members, source.weights)
    elif isinstance(source, str | os.PathLike):
        length = DEFAULT_SEQUENCE_LENGTH if sequence_length is None else sequence_length
        length = whole_number("sequence_length", length)
        source = _open_path(os.fspath(source), length, packing, format)
    elif isinstance(source, Mapping):
        source = Arrays({key: _column(value) for key, value in source.items()})
    elif isinstance(source, np.ndarray) or not all(
        hasattr(source, method) for method in ("__len__", "__getitem__")
    ):
        raise Refused(
            f"A {type(source).__name__} is no source of records. Give a dict of arrays such as "
            "{'x': x}, a path, or an object with __len__ and __getitem__."
        )
    if len(source) == 0:
        raise Refused(
            f"There are no records in {getattr(source, 'name', 'the data')}: it is empty."
        )
    if len(source) == sys.maxsize:
        raise Refused("The source has no end. Leave out its repeat(): a Stream repeats by itself.")
    return source


def one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Refused(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")


def _column(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    name = os.fspath(value)
    if not bucket.holds(name):
        return _load(_expand(name))
    with reading(name):
        found = bucket.find(name)
    if found is None:
        raise Refused(f"No such file: {name}.")
    with _copied_from(name):
        return _load(copies.fetch([found])[0])


def _expand(name: str) -> Path:
    return Path(os.path.expanduser(name.replace("${stdlib}", sysconfig.get_path("stdlib"))))


def _open_path(name: str, length: int, packing: Packing, format: Format) -> Any:
    if tokens.is_store(place := name if bucket.holds(name) else str(_expand(name))):
        return tokens.open_store(place, length, packing)
    if packing == "documents":
        raise Refused(f"{name} has no documents to pack. Make a token store: jaxresume prepare.")
    if not bucket.holds(name):
        if tables.is_dataset(_expand(name)):
            return tables.open_dataset(_expand(name), name)
        return _open_files(name, _files(name), _expand(name).is_file(), length, format)
    with reading(name):
        alone = None if name.endswith("/") else bucket.find(name)
        objects = [alone] if alone else copies.matching(name)
    if not objects:
        raise Refused(f"No such file or folder: {name}.")
    arrays = [found for found in objects if found.url.lower().endswith(_ARRAY_SUFFIXES)]
    with _copied_from(name):
        return _open_files(name, copies.fetch(arrays or objects), alone is not None, length, format)


@contextlib.contextmanager
def _copied_from(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if name not in str(error):
            error.add_note(f"That file was copied from {name}.")
        raise


def _open_files(name: str, files: list[Path], alone: bool, length: int, format: Format) -> Any:
    if shards := [file for file in files if _ARRAY_RECORD.search(file.name)]:
        return _open_array_records(name, shards)
    if any(file.suffix == ".arrow" for file in files):
        raise Refused(f"{name} holds Arrow files. Name a dataset's own folder, on a local disk.")
    if numbers := list(filter(idx.is_named_so, files)):
        return _open_idx(name, numbers)
    arrays = [file for file in files if file.suffix.lower() in _ARRAY_SUFFIXES]
    if not arrays:
        return _open_without_header(name, files, length, format)
    if not alone and all(file.suffix == ".npy" for file in arrays):
        columns = {file.stem: _load(file) for file in arrays}
        if len(columns) == len(arrays):
            return Arrays(columns, name)
    if len(arrays) > 1:
        raise Refused(
            f"{name} holds several sets of arrays. Name one .npz file, or a folder with one .npy "
            "file for each column."
        )
    loaded = _load(arrays[0])
    if isinstance(loaded, dict):
        return Arrays(loaded, name, small_file=arrays[0].stat().st_size <= WHOLE_UP_TO)
    if loaded.dtype.kind not in "iu":
        return Arrays({"x": loaded}, name)
    return Windows(loaded, length, name) if loaded.ndim == 1 else Arrays({"tokens": loaded}, name)


def _open_without_header(name: str, files: list[Path], length: int, format: Format) -> Windows:
    """Text, or bare token ids."""
    concerns = formats.examine(files, format)
    joined = JoinedFiles(files, formats.TOKEN_TYPES.get(format, np.dtype(np.uint8)))
    kind = Windows if format in formats.TOKEN_TYPES else TextWindows
    source = kind(joined[:] if joined.nbytes <= WHOLE_UP_TO else joined, length, name)
    source.concerns = concerns
    return source


def _open_array_records(name: str, files: list[Path]) -> Any:
    try:
        return grain.sources.ArrayRecordDataSource([*map(str, files)])
    except (RuntimeError, ValueError) as error:
        raise Refused(f"Cannot open the ArrayRecord files of {name}: {error}") from error


def _open_idx(name: str, files: list[Path]) -> Arrays:
    for problem in filter(None, map(token_headers.megatron_problem, files)):
        raise Refused(problem)
    loaded = [idx.load(file) for file in files]
    columns = {"y" if array.ndim == 1 else "x": array for array in loaded}
    if len(columns) < len(files):
        raise Refused(
            f"{name} holds {len(files)} IDX files. Name one of images and one of labels, with a "
            "glob such as train-*, or as {x: ..., y: ...}."
        )
    return Arrays(columns, name)


def _files(name: str) -> list[Path]:
    path = _expand(name)
    if path.is_file():
        return [path]
    pattern = os.path.join(glob.escape(str(path)), "**") if path.is_dir() else str(path)
    # Sorted, since the order of a listing differs from one machine to the next.
    found = sorted(Path(match) for match in glob.glob(pattern, recursive=True))
    if files := [file for file in found if not file.is_dir()]:
        return files
    if path.is_dir():
        raise Refused(f"The folder {name} is empty: there is no data to read.")
    where = "" if path.is_absolute() else f" (relative paths start from {Path.cwd()})"
    raise Refused(f"No such file or folder: {name}{where}.")


def _load(path: Path) -> Any:
    """A .npy file mapped into memory, or the arrays of a .npz file, or an IDX file's."""
    if idx.is_named_so(path):
        return idx.load(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return np.asarray(loaded)
        with loaded:
            return dict(loaded)
    except FileNotFoundError:
        raise Refused(f"No such file: {path}.") from None
    except OSError as error:
        raise ReadFailed(f"Could not read {path}: {error.strerror}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy takes any file it does not know for a pickle, and advises loading it unsafely.
        cause = "it holds pickled objects or is no NumPy file" if "ickle" in str(error) else error
        raise Refused(
            f"Cannot use {path}: {cause}. Write numeric arrays with numpy.save or numpy.savez."
        ) from error
