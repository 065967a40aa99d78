"""The files of any Orbax checkpoint: which folders hold pytrees, and what its JSON says."""

import json
import posixpath
from dataclasses import dataclass
from typing import Any

from jaxresume.checkpoint.manifest import Damaged
from jaxresume.storage import files
from jaxresume.storage.files import Path

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMITTED = "commit_success.txt"

_LARGEST_JSON = 2**24


@dataclass(frozen=True)
class Items:
    sizes: dict[str, int]  # of each file
    trees: list[str]  # the folders that hold a pytree; "" is the checkpoint itself
    documents: dict[str, Any]  # the JSON items, such as an iterator's state, by file
    time: float | None
    metrics: dict[str, Any]


def read(path: Path) -> Items:
    sizes = files.sizes(path)
    about = read_object(path, STEP_METADATA) if STEP_METADATA in sizes else {}
    handlers = about.get("item_handlers") or {}
    if not isinstance(handlers, dict):
        handlers = {"": handlers}
    trees = [posixpath.dirname(name) for name in sizes if posixpath.basename(name) == TREE_METADATA]
    for item, handler in handlers.items():
        if ("PyTree" in handler or "StandardCheckpoint" in handler) and item not in trees:
            raise Damaged(f"{posixpath.join(item, TREE_METADATA)} is missing")
        if "Json" in handler and item and not any(_is_json(name, item) for name in sizes):
            raise Damaged(f"the item {item} is missing")
    documents = {}
    for name, size in sizes.items():
        item = name.partition("/")[0]
        if _is_json(name, item) and {item, ""}.isdisjoint(trees) and size <= _LARGEST_JSON:
            documents[name] = read_json(path, name)
    metrics = documents.pop("metrics/metrics", None) or about.get("metrics")
    nanoseconds = about.get("commit_timestamp_nsecs")
    time = nanoseconds / 1e9 if nanoseconds else None
    return Items(sizes, trees, documents, time, metrics if isinstance(metrics, dict) else {})


def read_json(path: Path, name: str) -> Any:
    """NaN and the infinities, which Orbax lets into its JSON, become None."""
    content = files.read(path / name)
    if content is None:
        raise Damaged(f"{name} is missing")
    try:
        return json.loads(content, parse_constant=lambda _: None)
    except ValueError:
        raise Damaged(f"{name} is not readable JSON") from None


def read_object(path: Path, name: str) -> dict[str, Any]:
    if not isinstance(found := read_json(path, name), dict):
        raise Damaged(f"{name} is not a JSON object")
    return found


def _is_json(name: str, item: str) -> bool:
    """Orbax gives two of its JSON files no suffix."""
    named = name.endswith(".json") or name in (f"{item}/metadata", "metrics/metrics")
    return named and name.startswith(f"{item}/")
