"""Detect the format of the files that a path or a glob matches, and open them as a source."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import grain
import numpy as np

from jaxresume.data import formats, idx, leftovers, numpy_files
from jaxresume.data.changes.watch import Watch
from jaxresume.data.formats import TOKEN_TYPES, Format
from jaxresume.data.images import listing
from jaxresume.data.images.folder import BadImages, ImageFolder, ImageSize
from jaxresume.data.joined import open_array
from jaxresume.data.readings import Reading
from jaxresume.data.shards import find, llmc, names, npy
from jaxresume.data.shards.shard import (
    Corpus,
    Shard,
    base_name,
    is_beside_the_data,
    require_one_format,
    suffix,
)
from jaxresume.data.shards.source import open_corpus, without_documents
from jaxresume.data.sources import WHOLE_UP_TO, Arrays, Columns, Source, TextWindows, Windows
from jaxresume.data.tokens.source import Packing
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import ranged
from jaxresume.storage.ranged import Extent
from jaxresume.storage.store import File

_ARRAY_RECORD = re.compile(r"\.array_?record(-\d+-of-\d+)?$")
_INTEGER_TYPES = ("uint16", "uint32", "int32", "int64", "int16", "uint64", "uint8", "int8")
_TO_JOIN = (
    "If they are shards of tokens, set data.sequence_length (in Python: sequence_length=) to read "
    "them as one corpus."
)


@dataclass(frozen=True)
class Options:
    """How the user wants files to be read."""

    length: int
    wants_tokens: bool
    packing: Packing
    format: Format
    image_size: ImageSize | None
    bad_images: BadImages


class NamedFiles:
    """The files that a path, a glob or a Megatron prefix stands for."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
        self._pattern, self._found = find.match(name)
        self._files = self._found.files
        if not self._files:
            raise Refused(f"The folder {name} is empty: there is no data to read.")
        self._arrays = [file for file in self._files if suffix(file) in numpy_files.SUFFIXES]
        self._leftovers = leftovers.among(self._files, name)
        self._not_arrays = self._without_leftovers(
            [x for x in self._files if suffix(x) not in numpy_files.SUFFIXES]
        )
        self._known_heads: dict[File, bytes] = {}
        self._corpus: Corpus | None = None  # once they have been opened as one

    def open(self) -> Source:
        source, doubt = self._open(), self._found.doubt
        if isinstance(source, Columns):
            self._note_files(source)
        if doubt and isinstance(source, Columns):
            source.concerns.doubt = doubt
        elif doubt:
            log.warning(doubt)
        return source

    def other_readings(self) -> list[Reading]:
        """The ways in which a run may have begun to read the same files. Call `open` first."""
        types = map(np.dtype, _INTEGER_TYPES if self._corpus else ())
        readings: list[Reading] = [functools.partial(self._open_corpus, dtype) for dtype in types]
        return [*readings, self._open_without_shards]

    def _without_leftovers(self, files: Sequence[File]) -> list[File]:
        """`files` without the leftovers. Only shards use this: existing runs read all text."""
        left_out = set(self._leftovers)
        return [file for file in files if file not in left_out]

    def _note_files(self, source: Columns) -> None:
        """Tell the source which files it reads, and what is odd about their names."""
        warnings = source.concerns.warnings
        if self._corpus:
            source.files = [shard.file for shard in self._corpus.shards]
            warnings += filter(None, [names.warning_about_order(source.files)])
        else:
            source.files = self._arrays or self._files
        if self._leftovers and (self._corpus or isinstance(source, TextWindows)):
            fate, way_out = (
                ("left out", "If a shard is unfinished, finish it before a run begins.")
                if self._corpus
                else ("the text includes", "To leave such files out of a new run, use a glob.")
            )
            warnings.append(
                f"{self._name}: {fate} {leftovers.listed(self._leftovers)}, named like a temporary "
                f"file, a backup or a system's own file. {way_out}"
            )

    def _open(self) -> Source:
        name, files, options = self._name, self._files, self._options
        if options.format == "images":
            return self._open_images()
        are_plain_bytes = options.format == "bytes" and not any(map(idx.has_idx_name, files))
        if not are_plain_bytes and (
            corpus := find.with_index(self._pattern, self._without_leftovers(files))
        ):
            return self._open_with_headers(corpus)
        if options.packing != "windows":
            raise without_documents(name, options.packing)
        if shards := [path for path in self._found.names if _ARRAY_RECORD.search(path)]:
            return _open_array_records(name, self._found.fetch(shards))
        if any(suffix(file) == ".arrow" for file in files):
            raise Refused(
                f"{name} holds Arrow files. Name a dataset's own folder, on a local disk."
            )
        if numbers := list(filter(idx.has_idx_name, files)):
            return _open_idx(name, numbers)
        arrays = self._without_leftovers(self._arrays)
        if self._are_numpy() and (arrays or options.format not in TOKEN_TYPES):
            as_shards = self._open_npy_shards(arrays) if arrays else self._open_llmc_shards()
            return as_shards or self._open_numpy()
        if options.format == "auto" and listing.holds_images(name, self._found):
            return self._open_images()
        if arrays and options.format in TOKEN_TYPES:
            require_one_format("a .npy shard", arrays[0], self._not_arrays)
        return self._open_llmc_shards() or self._open_without_header(options.format)

    def _open_without_shards(self) -> Columns:
        """Open the files as NumPy columns, or else as if no file had a header."""
        format = self._options.format
        if self._options.packing != "windows":
            raise without_documents(self._name, self._options.packing)
        if self._are_numpy():
            source = self._open_numpy()
        else:
            source = self._open_without_header(format if format in TOKEN_TYPES else "bytes")
            source.concerns.began_on_bytes = format not in TOKEN_TYPES
        source.concerns.warnings.append(
            f"This run began by reading {self._name} as {source.format or 'columns'}, and keeps "
            "reading it that way. A new run reads these files by their headers."
        )
        return source

    def _heads(self, files: Sequence[File]) -> list[bytes]:
        unread = [file for file in files if file not in self._known_heads]
        self._known_heads |= zip(unread, formats.read_heads(unread), strict=True)
        return [self._known_heads[file] for file in files]

    def _open_images(self) -> ImageFolder:
        if self._options.packing != "windows":
            raise without_documents(self._name, self._options.packing)
        images, options = listing.list_images(self._name, self._found), self._options
        return ImageFolder(images, size=options.image_size, bad_images=options.bad_images)

    def _open_corpus(self, dtype: np.dtype | None = None) -> Columns:
        assert self._corpus
        options = self._options
        source = open_corpus(self._name, self._corpus, options.length, options.packing, dtype)
        if not self._corpus.keeps_type and options.format != "auto":
            source.format = options.format
        return source

    def _open_with_headers(self, corpus: Corpus) -> Columns:
        find.require_format(corpus, self._options.format)
        self._corpus = corpus
        return self._open_corpus()

    def _open_llmc_shards(self) -> Columns | None:
        if self._options.format == "bytes":
            return None
        files = self._without_leftovers(self._arrays) or self._without_leftovers(self._files)
        try:
            corpus = llmc.find(files, self._heads(files))
            return None if corpus is None else self._open_with_headers(corpus)
        except Refused as error:
            # A `Stream` is made before its `Run`, so it cannot know how that began.
            error.add_note("To resume a run that read these files as bytes, set format: bytes.")
            raise

    def _are_numpy(self) -> bool:
        """Whether to read .npy and .npz files with NumPy. With a `format`, they may be bare ids."""
        if self._options.format == "auto":
            return bool(self._arrays)
        return any(
            numpy_files.is_npy(x) or numpy_files.is_npz(x) for x in self._heads(self._arrays)
        )

    def _open_npy_shards(self, arrays: list[File]) -> Columns | None:
        """Open .npy files as shards of tokens. None if they are something else."""
        heads = self._heads(arrays)
        if any(map(numpy_files.is_npz, heads)):
            return None
        if self._found.is_file or self._options.wants_tokens:
            self._corpus = npy.find(arrays, heads, self._found.is_file, self._options.length)
        if self._corpus is None:
            return None
        require_one_format("a .npy shard", arrays[0], self._not_arrays)
        return self._open_corpus()

    def _open_numpy(self) -> Columns:
        name, files, heads, watch = self._name, self._arrays, self._heads(self._arrays), Watch()
        if len(files) == 1 and numpy_files.is_npz(heads[0]):
            is_small = files[0].size <= WHOLE_UP_TO
            return Arrays(numpy_files.load_npz(files[0]), name, small_file=is_small)
        keys = [base_name(file).removesuffix(".npy") for file in files]
        all_npy = all(file.path.endswith(".npy") for file in files)
        if not self._found.is_file and all_npy and len(set(keys)) == len(keys):
            arrays = [numpy_files.open_npy(*both, watch) for both in zip(files, heads, strict=True)]
            try:
                return Arrays(dict(zip(keys, arrays, strict=True)), name, watch=watch)
            except Refused as error:
                may_be_shards = all(x.dtype.kind in "iu" or not x.nbytes for x in arrays)
                raise Refused(
                    f"{error} {_how_to_read(files)}" if may_be_shards else str(error)
                ) from None
        if len(files) > 1:
            raise Refused(
                f"{name} holds several sets of arrays. Name one .npz file, or a folder with one "
                f".npy file for each column. {_how_to_read(files) if all_npy else ''}".rstrip()
            )
        array = numpy_files.open_npy(files[0], heads[0], watch)
        if array.dtype.kind in "iu" and array.ndim == 1:
            return Windows(array, self._options.length, name, watch)
        return Arrays({"tokens" if array.dtype.kind in "iu" else "x": array}, name, watch=watch)

    def _open_without_header(self, format: Format) -> Columns:
        """Open the files as text, or as bare token ids."""
        files = self._arrays or self._files
        if format in TOKEN_TYPES:
            files = self._without_leftovers(self._arrays) or self._without_leftovers(self._files)
            files = [file for file in files if not is_beside_the_data(file)] or files
        concerns = formats.examine(files, self._heads(files), format)
        if format in TOKEN_TYPES:
            dtype = TOKEN_TYPES[format]
            self._corpus = Corpus([Shard(x, 0, (x.size // dtype.itemsize,), dtype) for x in files])
            source = self._open_corpus()
        else:
            source = _open_text(self._name, files, self._options.length)
        source.concerns, source.format = concerns, format
        return source


def _how_to_read(files: Sequence[File]) -> str:
    """Advice for .npy files that cannot be read as columns."""
    if not (unlike := names.unlike_columns(files)):
        return _TO_JOIN
    return (
        f"By their names, {unlike[0].path} and {unlike[1].path} hold different things, so they are "
        "not joined as shards of tokens. Name only the tokens, by their file or a glob. If all are "
        "shards, name them alike: part_00.npy, part_01.npy."
    )


def _open_text(name: str, files: Sequence[File], length: int) -> TextWindows:
    watch, dtype = Watch(), np.dtype(np.uint8)
    if sum(file.size for file in files) <= WHOLE_UP_TO and not ranged.is_remote(files[0]):
        return TextWindows(np.frombuffer(b"".join(ranged.read_whole(files)), dtype), length, name)
    return TextWindows(open_array([*map(Extent.of, files)], dtype, watch), length, name, watch)


def _open_array_records(name: str, paths: list[Path]) -> Source:
    try:
        names = [os.fsencode(path).decode() for path in paths]
        return cast(Source, grain.sources.ArrayRecordDataSource(names))
    except UnicodeDecodeError:
        raise Refused(f"Cannot open {name!r}: its path is not UTF-8. Rename it.") from None
    except (RuntimeError, ValueError) as error:
        raise Refused(f"Cannot open the ArrayRecord files of {name}: {error}") from error


def _open_idx(name: str, files: list[File]) -> Arrays:
    columns = {"y" if array.ndim == 1 else "x": array for array in map(idx.load, files)}
    if len(columns) < len(files):
        raise Refused(
            f"{name} holds {len(files)} IDX files. Name one of images and one of labels, with a "
            "glob such as train-*, or as {x: ..., y: ...}."
        )
    return Arrays(columns, name)
