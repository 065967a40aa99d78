"""Some files can be read in several ways, called readings. A run keeps the one that it began with.

A run may have begun on the bytes of a shard whose header is now understood, on `.npy` shards as
columns, or on a copy that stored the same tokens in another integer type. The run's recorded
fingerprint shows which reading it used.
"""

from collections.abc import Callable, Iterable

from jaxresume.data.fingerprint import Fingerprint, difference, fingerprint
from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import Mixed, members_of
from jaxresume.data.sources import Columns, Source
from jaxresume.errors import Refused

Reading = Callable[[], Source]


def of_member(recorded: Fingerprint | None, name: str) -> Fingerprint | None:
    """What a run has recorded of one source of its mixture."""
    found: Fingerprint | None = (recorded or {}).get("sources", {}).get(name)
    return found


def began_on_bytes(source: object) -> bool:
    """Whether a run goes on with the bytes of files that a new run reads by their headers."""
    return any(x.concerns.began_on_bytes for x in members_of(source) if isinstance(x, Columns))


def may_differ(source: Source, recorded: Fingerprint | None) -> bool:
    """Whether `source` may not match `recorded`. It reads no more than a fingerprint would."""
    if isinstance(source, Mixed):
        return any(may_differ(x, of_member(recorded, name)) for name, x in source.members.items())
    if not recorded or not isinstance(source, Columns | ImageFolder):
        return False
    if recorded.get("records") != len(source):
        return True
    if isinstance(source, ImageFolder):
        return False
    return not source.watch.read(lambda: source.content).items() <= recorded.items()


def first_that_fits(readings: Iterable[Reading], recorded: Fingerprint) -> Source | None:
    """The first reading that gives the data with this fingerprint."""
    for reading in readings:
        try:
            source = reading()
            if len(source) == recorded.get("records") and not difference(
                recorded, fingerprint(source)
            ):
                return source
        except Refused:
            continue  # This reading fails, so the run cannot have used it.
    return None
