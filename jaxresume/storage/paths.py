"""From the path that a user types to one that every library underneath can use."""

import os

from etils.epath import Path as Path

from jaxresume.errors import Refused
from jaxresume.storage import bucket, client

PathLike = str | os.PathLike[str]


def resolve(path: PathLike) -> Path:
    """An absolute path, which Orbax insists on."""
    name = os.fspath(path)
    if bucket.holds(name):
        key = bucket.split(name)[1]
        # Orbax reads the path as a URL, and gcsfs as a glob.
        if set(key) & set("#?*[") or ".." in key.split("/"):
            raise Refused(f"Cannot use the path {name!r}: leave out # ? * [ and '..'.")
        client.prepare_for_orbax()
        return Path(name)
    if name.startswith("gs:/"):
        raise Refused(f"Cannot use the path {name!r}: write gs://, in a str (pathlib drops a /).")
    if not name or "://" in name:
        raise Refused(f"Cannot use the path {name!r}: give a local folder, or gs://bucket/path.")
    local = Path(os.path.abspath(os.path.expanduser(name)))
    if "://" in os.fspath(local):
        raise Refused(f"Cannot use the path {name!r}: Orbax takes it for {local}. Link to it.")
    return local
