"""How a model writes a conversation as text. A chat store keeps this as `chat.json`."""

import dataclasses
import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxresume import extras
from jaxresume.data.chat.rendered import Conversation, Rendered

DEFAULT, TOOL_USE = "default", "tool_use"


@dataclass(frozen=True)
class ChatFormat:
    templates: Mapping[str, str]  # Jinja sources: "default", and maybe "tool_use"
    special_tokens: Mapping[str, str]  # by the names that templates use, such as bos_token
    stop_tokens: Sequence[str]  # those that end an answer
    date: str | None = None  # "today", as YYYY-MM-DD, if a template asks for it

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self.templates.values())

    def template_name(self, conversation: Conversation) -> str:
        has_tools = conversation.variables.get("tools") is not None
        return TOOL_USE if has_tools and TOOL_USE in self.templates else DEFAULT

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendered:
        """The text that `apply_chat_template` gives. Raises `TemplateFailed`."""
        require_jinja()
        from jaxresume.data.chat import sandbox

        variables = {
            "tools": None,
            "documents": None,
            **self.special_tokens,
            **conversation.variables,
            "messages": list(conversation.messages),
            "add_generation_prompt": add_generation_prompt,
        }
        date = datetime.date.fromisoformat(self.date) if self.date else datetime.date.min
        return sandbox.render(self.templates[self.template_name(conversation)], variables, date)

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=1, sort_keys=True).encode() + b"\n"

    @classmethod
    def from_bytes(cls, content: bytes) -> "ChatFormat":
        return cls(**json.loads(content))


def require_jinja() -> None:
    jinja = extras.require("jinja2", "text", "A chat template")
    if [int(part) for part in jinja.__version__.split(".")[:3] if part.isdigit()] < [3, 1, 6]:
        problem = f"A chat template could leave the sandbox of jinja2 {jinja.__version__}"
        raise extras.missing(f"{problem}, so 3.1.6 or later is needed", "text")
