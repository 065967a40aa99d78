"""The files of any Orbax checkpoint: which folders hold pytrees, and what its JSON says."""

import json
import posixpath
from dataclasses import dataclass
from typing import Any

from jaxresume.checkpoint import orbax_io
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import msgpack_file
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMITTED = "commit_success.txt"

_LARGEST_JSON = 2**24


@dataclass(frozen=True)
class Items:
    sizes: dict[str, int]  # of each file
    trees: list[str]  # the folders that hold a pytree; "" is the checkpoint itself
    documents: Document  # the JSON items, such as an iterator's state, by file
    time: float | None
    metrics: Document
    is_file: bool = False  # The whole checkpoint is one msgpack file.

    def files_in(self, tree: str) -> list[str]:
        prefix = posixpath.join(tree, "")
        return [name.removeprefix(prefix) for name in self.sizes if name.startswith(prefix)]


def read(path: Path) -> Items:
    sizes = files.sizes(path)
    if not sizes and msgpack_file.is_file(path) and (file := files.find(path)):
        return Items({path.name: file.size}, [""], {}, None, {}, is_file=True)
    about = read_object(path, STEP_METADATA) if STEP_METADATA in sizes else {}
    handlers = about.get("item_handlers") or {}
    if not isinstance(handlers, dict):
        handlers = {"": handlers}
    trees = [posixpath.dirname(name) for name in sizes if posixpath.basename(name) == TREE_METADATA]
    trees += _trees_without_metadata(path, sizes, trees, handlers)
    for item, handler in handlers.items():
        if _saves_pytrees(handler) and item not in trees:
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


def read_object(path: Path, name: str) -> Document:
    if not isinstance(found := read_json(path, name), dict):
        raise Damaged(f"{name} is not a JSON object")
    return found


def _saves_pytrees(handler: str) -> bool:
    return "PyTree" in handler or "StandardCheckpoint" in handler


def _trees_without_metadata(
    path: Path, sizes: dict[str, int], trees: list[str], handlers: dict[str, str]
) -> list[str]:
    """Orbax 0.2 kept a tree's structure only in its msgpack file."""
    if handlers or "" in trees:
        return []
    found = set()
    for folder, file in (posixpath.split(name) for name in sizes if name.count("/") <= 1):
        # Arrays with neither file beside them are a tree that has lost its structure.
        if file == orbax_io.INDEX or (
            file == msgpack_file.NAME and msgpack_file.is_in(path / folder)
        ):
            found.add(folder)
    return [""] if "" in found and not trees else sorted(found - {"", *trees})


def _is_json(name: str, item: str) -> bool:
    """Orbax gives two of its JSON files no suffix."""
    named = name.endswith(".json") or name in (f"{item}/metadata", "metrics/metrics")
    return named and name.startswith(f"{item}/")
