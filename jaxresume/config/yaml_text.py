"""YAML 1.2 to plain values, within limits, remembering the line of each key."""

import re
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from jaxresume.data.signatures import marked_encoding
from jaxresume.errors import Refused

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000

Key = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_PLAIN = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")}


def decode(content: bytes, name: str) -> str:
    if len(content) > MAX_BYTES:
        raise Refused(f"{name} is too large for a config: the limit is {MAX_BYTES // 1024} KiB.")
    encoding = marked_encoding(content) or "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Refused(f"{name}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def parse(
    text: str, name: str, literal: frozenset[Key], at: Key = ()
) -> tuple[Any, dict[Key, int]]:
    """The parsed value, and the line of each key.

    Values at the `literal` keys stay text as typed, so a path `007` does not become a number. `at`
    is the key under which the text belongs, for an override.
    """
    yaml = YAML(typ="safe", pure=True)
    lines: dict[Key, int] = {}
    try:
        _require_small(text, name)
        root = yaml.compose(text)
        if root is None:
            return None, lines
        _prepare(root, at, literal, lines, name)
        return yaml.constructor.construct_document(root), lines
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        what = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if "'\\t'" in what else ""
        if "alias" in what:
            hint += " Put quotes around text that begins with *."
        if blank := re.search("[\u00a0\u2007\u202f]", text):
            line = text.count("\n", 0, blank.start()) + 1
            hint += f" Line {line} has a no-break space, which YAML does not take for a space."
        raise Refused(f"{name}, line {mark.line + 1}: {what}.{hint}") from None
    except (YAMLError, ValueError, AssertionError) as error:
        if isinstance(error, Refused):
            raise
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        where = f"{name}, line {line}" if hasattr(error, "position") else name
        raise Refused(f"{where}: {str(error).splitlines()[0]}.") from None


def is_among(key: Key, keys: frozenset[Key]) -> bool:
    """Whether `key` is in `keys`, where `*` as a last part matches any name."""
    return key in keys or (*key[:-1], "*") in keys


def _require_small(text: str, name: str) -> None:
    """Refuse too many values or levels. Aliases count in full, but are never expanded."""
    count = 0
    open_at: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_at.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor has no end.
        if isinstance(event, events.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, events.NodeEvent):
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = open_at.pop()
            sizes[anchor] = count - before
        where = f"{name}, line {event.start_mark.line + 1}"
        if len(open_at) > MAX_DEPTH:
            raise Refused(f"{where}: nested too deeply; the limit is {MAX_DEPTH} levels.")
        if count > MAX_VALUES:
            raise Refused(f"{where}: too many values, aliases counted; the limit is {MAX_VALUES}.")


def _prepare(node: Any, at: Key, literal: frozenset[Key], lines: dict[Key, int], name: str) -> None:
    where = f"{name}, line {node.start_mark.line + 1}"
    if len(at) > MAX_DEPTH:
        raise Refused(f"{where}: nested too deeply; the limit is {MAX_DEPTH} levels.")
    scalar = isinstance(node, nodes.ScalarNode)
    is_text = scalar and is_among(at, literal) and node.tag != _TAG + "null"
    if node.tag == _TAG + "timestamp" or is_text:
        node.tag = _TAG + "str"
    if node.tag not in _PLAIN:
        raise Refused(f"{where}: the tag {node.tag} is not allowed; a config holds plain values.")
    if isinstance(node, nodes.MappingNode):
        for key, value in node.value:
            if not isinstance(key, nodes.ScalarNode):
                raise Refused(f"{where}: a key must be a word. Put quotes around text with braces.")
            lines[(*at, key.value)] = key.start_mark.line + 1
            _prepare(value, (*at, key.value), literal, lines, name)
    elif not scalar:
        for number, item in enumerate(node.value):
            _prepare(item, (*at, str(number)), literal, lines, name)
