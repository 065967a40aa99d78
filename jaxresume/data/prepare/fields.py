"""Which part of a record makes a document."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from jaxresume.data.prepare.bad_records import BadRecord, as_text
from jaxresume.errors import suggest

DEFAULT_FIELD = "text"
DEFAULT_CHAT_FIELD = "messages"
CHAT_HINT = "To train on conversations, give --chat."

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Field(Generic[T]):
    name: str
    # From a record that has the field, and its place in the file, to a document.
    read: Callable[[Mapping[str, object], str], T | BadRecord]
    optional: Sequence[str] = ()  # other fields that `read` uses, if the record has them
    example: str = '"..."'


def text_field(name: str) -> Field[str]:
    def read(record: Mapping[str, object], where: str) -> str | BadRecord:
        value = record[name]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return BadRecord(where, f"{name!r} is of type list, not text. {CHAT_HINT}")
        return as_text(value, where, name)

    return Field(name, read)


def no_field(field: str, present: Sequence[str]) -> str:
    hint = chat_hint(field, present) or suggest(field, present)
    return f"there is no field {field!r}. --field names the one that holds the text. {hint}"


def chat_hint(field: str, present: Sequence[str]) -> str | None:
    """For records that lack `field`, and seem to hold conversations."""
    if field == DEFAULT_FIELD and DEFAULT_CHAT_FIELD in present:
        return f"There is {DEFAULT_CHAT_FIELD!r}. {CHAT_HINT}"
    if field == DEFAULT_FIELD and "conversations" in present:
        return "To train on conversations, give --chat --field conversations."
    return None


def spells_messages(text: str) -> bool:
    """Whether the text looks like a list of messages in JSON, as in a cell of a table."""
    return bool(re.match(r'\s*\[\s*\{\s*"(role|content|from)"\s*:', text))
