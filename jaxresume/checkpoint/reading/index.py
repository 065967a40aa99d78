"""The merged index of a pytree: which chunks it lists, and where their bytes lie.

TensorStore calls this format OCDBT. Reading the index reads no array data.
"""

import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass

import tensorstore as ts

from jaxresume.checkpoint import orbax_io, timeouts
from jaxresume.storage.files import Path


@dataclass(frozen=True)
class Location:
    file: str  # relative to the pytree's folder
    end: int  # The file must have at least this many bytes.


def read(folder: Path) -> dict[str, Location | None]:
    """Every key. A small value lies in the index itself, and has no location."""
    base = ts.KvStore.open(orbax_io.kvstore(folder)).result()
    root = timeouts.result(folder, ts.ocdbt.dump(base))["versions"][-1]["root"]
    return dict(_below(folder, base, root["location"], b"")) if "location" in root else {}


def _below(
    folder: Path, base: ts.KvStore, location: str, prefix: bytes
) -> Iterator[tuple[str, Location | None]]:
    node = timeouts.result(folder, ts.ocdbt.dump(base, location))
    for entry in node["entries"]:
        if node["height"]:
            yield from _below(
                folder, base, entry["location"], prefix + entry["subtree_common_prefix"]
            )
        else:
            value = entry.get("indirect_value")
            yield (prefix + entry["key"]).decode(), _parse(value) if value else None


def _parse(location: str) -> Location:
    _, folder, file, offset, length = location.split(":")
    return Location(urllib.parse.unquote(folder + file), int(offset) + int(length))
