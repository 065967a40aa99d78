"""From what a user names as data to a random-access source. Nothing here unpickles."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeGuard, cast, get_args

import grain
import numpy as np

from jaxresume.data import formats, idx, joined, numpy_files, tables, token_headers
from jaxresume.data.array_trees import as_array_tree
from jaxresume.data.changes.watch import Watch, total_size
from jaxresume.data.formats import Format
from jaxresume.data.mixture import Mixed, Mixture
from jaxresume.data.own_sources import watched_column
from jaxresume.data.sources import (
    WHOLE_UP_TO,
    Arrays,
    Columns,
    Sliceable,
    Source,
    TextWindows,
    Windows,
)
from jaxresume.data.tokens import source as tokens
from jaxresume.data.tokens.source import Packing as Packing
from jaxresume.errors import Refused, suggest, whole_number
from jaxresume.messages import log
from jaxresume.storage import inputs
from jaxresume.storage.files import reading

DEFAULT_SEQUENCE_LENGTH = 128
_ARRAY_RECORD = re.compile(r"\.array_?record(-\d+-of-\d+)?$")
_MAPPING_IS_ONE_SET = (
    "A mapping names the columns of one set, each a .npy or IDX file, as in {x: x.npy, y: y.npy}. "
    "To train on several sets, make a mixture: {NAME: {path: PATH, weight: 1}, ...}. "
    "Evaluation takes one set."
)


def open_source(
    source: object,
    sequence_length: int | None = None,
    packing: Packing = "windows",
    format: Format = "auto",
) -> Source:
    """A Grain random-access source for a pytree of arrays, a path, or a source as it is."""
    one_of("packing", packing, get_args(Packing))
    one_of("format", format, get_args(Format))
    if isinstance(source, Mixture):
        members = {
            name: open_source(member, sequence_length, packing, source.formats.get(name, format))
            for name, member in source.sources.items()
        }
        if any(isinstance(member, Mixed) for member in members.values()):
            raise Refused("A mixture cannot hold a mixture. Multiply the weights out.")
        source = Mixed(members, source.weights, source.formats)
    elif isinstance(source, str | os.PathLike):
        length = DEFAULT_SEQUENCE_LENGTH if sequence_length is None else sequence_length
        length = whole_number("sequence_length", length)
        source = _open_path(os.fspath(source), length, packing, format)
    elif tree := as_array_tree(source):
        if packing == "masked_windows" and "segments" not in tree.columns:
            raise Refused(
                "These columns have no document ends to mask at. Give them `segments` and "
                "`positions`, or make a token store: jaxresume prepare."
            )
        source = _open_columns(tree.columns)
        source.structure = tree.structure
    elif not _is_source(source):
        raise Refused(
            f"A {type(source).__name__} is no source of records. Give a dict of arrays such as "
            "{'x': x}, a path, or an object with __len__ and __getitem__."
        )
    if len(source) == 0:
        raise Refused(
            f"There are no records in {getattr(source, 'name', 'the data')}: it is empty."
        )
    if len(source) == sys.maxsize:
        raise Refused(
            "The source has no end. Leave out its repeat(): a Stream repeats by itself. Pass the "
            "function of a random_map as transform=, so that each epoch gets new draws."
        )
    return source


def _is_source(value: object) -> TypeGuard[Source]:
    # By `hasattr`, since a wrapper may pass these on with `__getattr__`.
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Refused(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")


def _open_columns(columns: Mapping[str, object]) -> Arrays:
    watch = Watch()
    arrays = {
        key: _load_column(key, os.fspath(value), watch)
        if isinstance(value, str | os.PathLike)
        else watched_column(value, watch)
        for key, value in columns.items()
    }
    try:
        return Arrays(arrays, watch=watch)
    except Refused as error:
        if columns and all(isinstance(value, str | os.PathLike) for value in columns.values()):
            raise Refused(f"{error} {_MAPPING_IS_ONE_SET}") from None
        raise


def _load_column(key: str, name: str, watch: Watch) -> object:
    not_a_column = Refused(f"{name}, given for {key}, is not one column. {_MAPPING_IS_ONE_SET}")
    if (path := inputs.local_file(name)) is None:
        raise not_a_column
    with inputs.naming_origin(name):
        if idx.is_named_so(path):
            return _load_idx(path)
        is_npy_without_header = path.suffix.lower() == ".npy" and not numpy_files.has_header(path)
        if not (numpy_files.is_npy(path) or is_npy_without_header):
            raise not_a_column
        return numpy_files.load(path, watch)


def _open_path(name: str, length: int, packing: Packing, format: Format) -> Source:
    if tokens.is_store(place := inputs.expand(name)):
        return tokens.open_store(place, length, packing)
    if packing != "windows":
        lacks = "documents to pack" if packing == "documents" else "document ends to mask at"
        raise Refused(f"{name} has no {lacks}. Make a token store: jaxresume prepare.")
    if tables.is_dataset(Path(place)):
        return tables.open_dataset(Path(place), name)
    with inputs.naming_origin(name):
        files, found = inputs.local_files(name, preferred=numpy_files.SUFFIXES)
        source = _open_files(name, files, found.is_file, length, format)
    if found.doubt and isinstance(source, Columns):
        source.concerns.doubt = found.doubt
    elif found.doubt:
        log.warning(found.doubt)
    return source


def _open_files(name: str, files: list[Path], alone: bool, length: int, format: Format) -> Source:
    if shards := [file for file in files if _ARRAY_RECORD.search(file.name)]:
        return _open_array_records(name, shards)
    if any(file.suffix == ".arrow" for file in files):
        raise Refused(f"{name} holds Arrow files. Name a dataset's own folder, on a local disk.")
    if numbers := list(filter(idx.is_named_so, files)):
        return _open_idx(name, numbers)
    arrays = [file for file in files if file.suffix.lower() in numpy_files.SUFFIXES]
    if arrays and (format == "auto" or any(map(numpy_files.has_header, arrays))):
        return _open_numpy(name, arrays, alone, length)
    return _open_without_header(name, arrays or files, length, format)


def _open_numpy(name: str, files: list[Path], alone: bool, length: int) -> Columns:
    watch = Watch()
    if not alone and all(file.suffix == ".npy" for file in files):
        columns = {file.stem: numpy_files.load(file, watch) for file in files}
        if len(columns) == len(files):
            return Arrays(columns, name, watch=watch)
    if len(files) > 1:
        raise Refused(
            f"{name} holds several sets of arrays. Name one .npz file, or a folder with one .npy "
            "file for each column."
        )
    loaded = numpy_files.load(files[0], watch)
    if isinstance(loaded, dict):
        return Arrays(loaded, name, small_file=files[0].stat().st_size <= WHOLE_UP_TO)
    if loaded.dtype.kind in "iu" and loaded.ndim == 1:
        return Windows(loaded, length, name, watch)
    return Arrays({"tokens" if loaded.dtype.kind in "iu" else "x": loaded}, name, watch=watch)


def _open_without_header(name: str, files: list[Path], length: int, format: Format) -> Windows:
    """Text, or bare token ids."""
    concerns, watch = formats.examine(files, format), Watch()
    is_text = format not in formats.TOKEN_TYPES
    dtype = np.dtype(np.uint8) if is_text else formats.TOKEN_TYPES[format]
    values: Sliceable
    if total_size(files) <= WHOLE_UP_TO:
        values = joined.read_whole(files, dtype)
    elif len(files) == 1 and not is_text:
        with reading(files[0]):
            values = watch.add_array(files[0], lambda: np.memmap(files[0], dtype, "r"))
    else:
        values = joined.JoinedFiles(watch.add(files), dtype)
        watch.set_records(*values.windows_in_files(length))
    source = (TextWindows if is_text else Windows)(values, length, name, watch)
    source.concerns, source.format = concerns, format
    return source


def _open_array_records(name: str, files: list[Path]) -> Source:
    try:
        names = [os.fsencode(file).decode() for file in files]
        return cast(Source, grain.sources.ArrayRecordDataSource(names))
    except UnicodeDecodeError:
        raise Refused(f"Cannot open {name!r}: its path is not UTF-8. Rename it.") from None
    except (RuntimeError, ValueError) as error:
        raise Refused(f"Cannot open the ArrayRecord files of {name}: {error}") from error


def _open_idx(name: str, files: list[Path]) -> Arrays:
    columns = {"y" if array.ndim == 1 else "x": array for array in map(_load_idx, files)}
    if len(columns) < len(files):
        raise Refused(
            f"{name} holds {len(files)} IDX files. Name one of images and one of labels, with a "
            "glob such as train-*, or as {x: ..., y: ...}."
        )
    return Arrays(columns, name)


def _load_idx(file: Path) -> np.ndarray:
    if problem := token_headers.megatron_problem(file):
        raise Refused(problem)
    return idx.load(file)
