"""What goes into a chat template, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Message = Mapping[str, object]


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    # What else the template is given, such as `tools`, `documents` or `enable_thinking`.
    variables: Mapping[str, object] = field(default_factory=dict)

    @property
    def assistant_places(self) -> list[int]:
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    def first(self, count: int) -> "Conversation":
        return Conversation(self.messages[:count], self.variables)


class Span(NamedTuple):
    """The characters `text[start:end]`."""

    start: int
    end: int


@dataclass(frozen=True)
class Rendered:
    text: str
    tagged: list[Span] | None  # by `{% generation %}`; None if the template has no such tag
    turns: list[Span]  # what the template's loop wrote for each message of the assistant


class TemplateFailed(Exception):
    """The template raised an error on a conversation."""
