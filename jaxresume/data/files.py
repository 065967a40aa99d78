"""Open the data that a user names as a random-access source. Nothing here unpickles."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeGuard, get_args

from jaxresume import dry_run
from jaxresume.data import formats, idx, numpy_files, readings, tables
from jaxresume.data.array_trees import as_array_tree
from jaxresume.data.changes.watch import Watch
from jaxresume.data.fingerprint import Fingerprint
from jaxresume.data.formats import Format
from jaxresume.data.images import classes
from jaxresume.data.images.folder import BadImages, ImageSize
from jaxresume.data.mixture import Mixed, Mixture
from jaxresume.data.named_files import NamedFiles, Options
from jaxresume.data.own_sources import watched_column
from jaxresume.data.shards.shard import suffix
from jaxresume.data.sources import Arrays, Source
from jaxresume.data.tokens import source as tokens
from jaxresume.data.tokens.source import Packing as Packing
from jaxresume.errors import Refused, suggest, whole_number
from jaxresume.storage import inputs

DEFAULT_SEQUENCE_LENGTH = 128
_MAPPING_IS_ONE_SET = (
    "A mapping names the columns of one set, each a .npy or IDX file, as in {x: x.npy, y: y.npy}. "
    "To train on several sets, make a mixture: {NAME: {path: PATH, weight: 1}, ...}. "
    "To evaluate on several, name them under eval.sets: {NAME: PATH, ...}."
)


def open_source(
    source: object,
    sequence_length: int | None = None,
    packing: Packing = "windows",
    format: Format = "auto",
    *,
    wants_tokens: bool | None = None,
    image_size: ImageSize | None = None,
    bad_images: BadImages = "stop",
    recorded: Fingerprint | None = None,
) -> Source:
    """A Grain random-access source for a pytree of arrays, a path, or a source as it is.

    Args:
        wants_tokens: Read several .npy files as the shards of one corpus, and not as columns.
            By default it is true if `sequence_length` is given.
        recorded: The fingerprint that a run has recorded. If the files can be read in several
            ways, the way that gives this fingerprint is chosen.
    """
    one_of("packing", packing, get_args(Packing))
    length = DEFAULT_SEQUENCE_LENGTH if sequence_length is None else sequence_length
    if wants_tokens is None:
        wants_tokens = sequence_length is not None
    options = Options(length, wants_tokens, packing, format, image_size, bad_images)
    return _open(source, options, recorded)


def _open(source: object, options: Options, recorded: Fingerprint | None) -> Source:
    one_of("format", options.format, get_args(Format))
    if isinstance(source, Mixture):
        source = _open_mixture(source, options, recorded)
    elif isinstance(source, str | os.PathLike):
        length = whole_number("sequence_length", options.length)
        source = _open_path(
            os.fspath(source), dataclasses.replace(options, length=length), recorded
        )
    elif tree := as_array_tree(source):
        if options.packing == "masked_windows" and "segments" not in tree.columns:
            raise Refused(
                "These columns have no document ends to mask at. Give them `segments` and "
                "`positions`, or make a token store: jaxresume prepare."
            )
        source = _open_columns(tree.columns)
        source.structure = tree.structure
    elif not _is_source(source):
        raise Refused(
            f"A {type(source).__name__} is not a source of records. Give a dict of arrays such "
            "as {'x': x}, a path, or an object with __len__ and __getitem__."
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


def _open_mixture(mixture: Mixture, options: Options, recorded: Fingerprint | None) -> Mixed:
    members = {}
    for name, member in mixture.sources.items():
        own = dataclasses.replace(options, format=mixture.formats.get(name, options.format))
        members[name] = _open(member, own, readings.of_member(recorded, name))
    if any(isinstance(member, Mixed) for member in members.values()):
        raise Refused("A mixture cannot hold a mixture. Put all the sources into one mixture.")
    return Mixed(classes.numbered_together(members), mixture.weights, mixture.formats)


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
    found = inputs.match(name)
    if found.is_file:
        [file], [head] = found.files, formats.read_heads(found.files)
        if idx.has_idx_name(file):
            return idx.load(file)
        if numpy_files.is_npy(head) or (suffix(file) == ".npy" and not numpy_files.is_npz(head)):
            return numpy_files.open_npy(file, head, watch)
    raise Refused(f"{name}, given for {key}, is not one column. {_MAPPING_IS_ONE_SET}")


def _open_path(name: str, options: Options, recorded: Fingerprint | None) -> Source:
    dry_run.require_at_hand(name)
    if tokens.is_store(place := inputs.expand(name)):
        return tokens.open_store(place, options.length, options.packing)
    if options.packing == "windows" and tables.is_dataset(Path(place)):
        return tables.open_dataset(Path(place), name)
    files = NamedFiles(name, options)
    if not recorded or "sources" in recorded:
        return files.open()
    try:
        source = files.open()
    except Refused:
        if (earlier := readings.first_that_fits(files.other_readings(), recorded)) is None:
            raise
        return earlier
    if readings.may_differ(source, recorded):
        every = [lambda: source, *files.other_readings()]
        return readings.first_that_fits(every, recorded) or source
    return source
