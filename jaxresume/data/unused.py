"""Warn of options that have no effect on the data at hand."""

from collections.abc import Sequence

from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import Mixed, members_of
from jaxresume.data.own_sources import has_random_map
from jaxresume.data.records import is_stored_by_column
from jaxresume.data.sources import Columns, Source, Windows
from jaxresume.data.tokens.source import Conversations, Tokens
from jaxresume.messages import log


def warn_of_unused_options(
    sources: Sequence[Source],
    *,
    prefix: str,
    sequence_length: int | None,
    packing: str | None,
    format: str,
    readers: int,
    reader_processes: bool,
    has_transform: bool,
) -> None:
    """Warn about each option that has no effect on any of the opened `sources`.

    `prefix` goes before each option's name. `packing` is None if the user did not set it.
    """
    members = [member for source in sources for member in members_of(source)]

    def warn(name: str, why: str) -> None:
        log.warning(f"{prefix}{name} has no effect: {why}.")

    if sequence_length is not None and not any(_fits(one, sequence_length) for one in members):
        warn("sequence_length", "it cuts text and flat token files, and this data is in records")
    if packing not in (None, "windows") and not any(isinstance(one, Tokens) for one in members):
        warn("packing", "this data has no documents to pack")
    if packing not in (None, "documents") and any(isinstance(x, Conversations) for x in members):
        log.warning(
            f"{prefix}packing {packing} has no effect on a chat store: its conversations are "
            "always packed whole."
        )
    if format != "auto" and not any(_format_of(one) == format for one in members):
        warn("format", "it is for files without a header, and no such file is read with it")
    if not has_transform and all(map(is_stored_by_column, sources)):
        why = "arrays and tokens with no transform are read a whole batch at a time"
        if readers > 1:
            warn("readers", why)
        if reader_processes:
            warn("reader_processes", why)
    for mixture in (source for source in sources if isinstance(source, Mixed)):
        for name, own_format in mixture.formats.items():
            if own_format != "auto" and _format_of(mixture.members[name]) is None:
                log.warning(f"The format of the source {name} has no effect: it has a header.")


def warn_of_repeated_draws(source: Source) -> None:
    """Warn if a source that is read for several epochs has a Grain `random_map`."""
    if any(has_random_map(one) for one in members_of(source) if not isinstance(one, Columns)):
        log.warning(
            "The source has a random_map, which draws the same values for a record in every "
            "epoch. For new draws in each epoch, pass that function as transform= instead."
        )


def _fits(source: Source, sequence_length: int) -> bool:
    """Whether the source was cut to this length, or has rows of just this length."""
    if isinstance(source, Windows | Tokens):
        return True
    tokens = source.stored.get("tokens") if isinstance(source, Columns) else None
    return tokens is not None and tokens.shape[1:] == (sequence_length + 1,)


def _format_of(source: Source) -> str | None:
    if isinstance(source, ImageFolder):
        return "images"
    return source.format if isinstance(source, Columns) else None
