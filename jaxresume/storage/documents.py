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


class OddFormat(Malformed):
    """The format number is one flipped bit away from ours. Damage is the likelier cause."""

    def __init__(self, path: Path, version: int, document: Document) -> None:
        super().__init__(
            f"{path} is damaged: it has format version {version} instead of {FORMAT}. "
            "(If a newer jaxresume wrote it, upgrade this one.)"
        )
        self.version, self.document = version, document


def write(path: Path, document: Mapping[str, object]) -> None:
    files.write(path, to_bytes(document))


def to_bytes(document: Mapping[str, object]) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=1).encode() + b"\n"


def read(path: Path, newest: int = FORMAT) -> Document | None:
    """The document, or None if there is no such file.

    `newest` is the last format that the caller knows. The key `format` is removed if it is 1.
    """
    content = files.read(path)
    return None if content is None else parse(content, path, newest)


def parse(content: bytes, path: Path, newest: int = FORMAT) -> Document:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    version = document.pop("format", None) if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise Malformed(f"{path} is damaged: it is not JSON with a format version.")
    if version > newest:
        if version < 10 and (version ^ FORMAT).bit_count() == 1:
            raise OddFormat(path, version, document)
        raise too_new(path, version, newest)
    return dict(document) if version == FORMAT else {"format": version, **document}


def too_new(path: Path, version: int, newest: int = FORMAT) -> Refused:
    return Refused(
        f"{path} has format version {version}, and this jaxresume reads up to version {newest}. "
        "Upgrade jaxresume. If no newer jaxresume wrote the file, it is damaged: move it away."
    )
