"""JSON files that carry a format version."""

import json
from collections.abc import Mapping
from typing import Any

from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.files import Path

FORMAT = 1

Document = dict[str, Any]


class Malformed(Refused):
    """A stored file is not what jaxresume wrote."""


def write(path: Path, document: Mapping[str, Any]) -> None:
    files.write(path, json.dumps({"format": FORMAT, **document}, indent=1).encode() + b"\n")


def read(path: Path) -> Document | None:
    """The document without its version, or None if there is no such file."""
    content = files.read(path)
    return None if content is None else parse(content, path)


def parse(content: bytes, path: Path) -> Document:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    version = document.pop("format", None) if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise Malformed(f"{path} is damaged: it is not JSON with a format version.")
    if version > FORMAT:
        raise Refused(
            f"{path} has format version {version}, and this jaxresume reads up to version "
            f"{FORMAT}. Upgrade jaxresume; or, if no newer one wrote it, "
            "it is damaged: move it away."
        )
    return dict(document)
