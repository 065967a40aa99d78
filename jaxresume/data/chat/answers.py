"""Find the assistant's answers in the text of a conversation.

A template with `{% generation %}` tags marks them itself. For any other, an answer is what the
template writes for a message of the assistant, from after the header through the end-of-turn token.
The text is never searched for a header or for an answer, since a user may have written the same.
"""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jaxresume.data.chat.format import TOOL_USE, ChatFormat
from jaxresume.data.chat.rendered import Conversation, Message, Rendered, Span, TemplateFailed

# Text that no template changes, and that no real conversation holds.
_MARK = "Qz7mark7zQ"
_PROBE = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": _MARK},
    {"role": "user", "content": "Second question"},
    {"role": "assistant", "content": "Second answer"},
]


class AnswersUnknown(Exception):
    """The template does not show which text is the assistant's. The message says why."""


@dataclass(frozen=True)
class Answers:
    text: str
    spans: list[Span]
    unused_roles: list[str]  # of the messages whose content the template left out


@dataclass(frozen=True)
class _Layout:
    """What a template writes around an answer."""

    headers: Sequence[str]  # the longest first
    has_prompt: bool  # whether the template can write the header alone
    tail: str  # after the end-of-turn token
    has_end_of_turn: bool


class AnswerFinder:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._layouts = functools.lru_cache(maxsize=64)(self._probe_layout)
        self._stop = re.compile(rf"\s*(?:{'|'.join(map(re.escape, chat.stop_tokens))})")

    def find(self, conversation: Conversation) -> Answers:
        """Raises `TemplateFailed` or `AnswersUnknown`."""
        rendered = self._chat.render(conversation)
        marked = _with_others_marked(conversation)
        marked_rendered = self._chat.render(marked)
        if rendered.tagged is None:
            for start, end in self._spans(marked, marked_rendered):
                if _MARK in marked_rendered.text[start:end]:
                    raise AnswersUnknown("it writes other messages inside the assistant's turn")
        unused = [
            str(message["role"])
            for at, message in enumerate(marked.messages)
            if message != conversation.messages[at] and _mark(at) not in marked_rendered.text
        ]
        return Answers(rendered.text, self._spans(conversation, rendered), unused)

    def sample_answer(self) -> str:
        """The text of a simple answer that counts in the loss, with the token that ends it."""
        probe = Conversation(_PROBE[:2])
        rendered = self._chat.render(probe)
        return "".join(rendered.text[start:end] for start, end in self._spans(probe, rendered))

    def _spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        if rendered.tagged is not None:
            return rendered.tagged
        variables = dict(conversation.variables)
        variables.pop("documents", None)
        if self._chat.template_name(conversation) != TOOL_USE:
            variables.pop("tools", None)
        layout, text = self._layouts(json.dumps(variables)), rendered.text
        turns = zip(conversation.assistant_places, self._turns(conversation, rendered), strict=True)
        return [
            Span(
                self._answer_start(conversation.first(at), text, turn, layout),
                self._answer_end(text, turn, layout),
            )
            for at, turn in turns
        ]

    def _turns(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        """The text of each of the assistant's messages, with its header."""
        places = conversation.assistant_places
        if len(rendered.turns) == len(places):
            return rendered.turns
        # The template has no plain loop over the messages. See how each one makes the text grow.
        turns = []
        for at in places:
            before = self._chat.render(conversation.first(at)).text if at else ""
            after = self._chat.render(conversation.first(at + 1)).text
            if before == after:
                raise AnswersUnknown(f"it writes nothing for message {at + 1}")
            if not (after.startswith(before) and rendered.text.startswith(after)):
                raise AnswersUnknown(f"the text of message {at + 1} depends on later messages")
            turns.append(Span(len(before), len(after)))
        return turns

    def _answer_start(self, earlier: Conversation, text: str, turn: Span, layout: _Layout) -> int:
        for header in layout.headers:
            if text.startswith(header, turn.start, turn.end):
                return turn.start + len(header)
        # An answer may have another header after a tool's result.
        prompt = self._chat.render(earlier, add_generation_prompt=True).text
        if layout.has_prompt and text.startswith(prompt) and turn.start <= len(prompt) < turn.end:
            return len(prompt)
        raise AnswersUnknown(f"message {len(earlier.messages) + 1} has an unusual header")

    def _answer_end(self, text: str, turn: Span, layout: _Layout) -> int:
        if layout.has_end_of_turn:
            return turn.start + len(text[turn.start : turn.end].removesuffix(layout.tail))
        # Some templates close a turn only when the next one begins, or after their loop.
        stop = self._stop.match(text, turn.end)
        return stop.end() if stop else turn.end

    def _probe_layout(self, variables_as_json: str) -> _Layout:
        probe = Conversation(_PROBE, json.loads(variables_as_json))
        try:
            rendered = self._chat.render(probe)
            turn = self._turns(probe, rendered)[0]
            prompt = self._chat.render(probe.first(1), add_generation_prompt=True).text
        except TemplateFailed as error:
            raise AnswersUnknown(f"it fails on two plain questions and answers: {error}") from error
        opening, found, closing = rendered.text[turn.start : turn.end].partition(_MARK)
        if not found:
            raise AnswersUnknown("it does not write an answer where the assistant's message is")
        asked = prompt[turn.start :] if prompt.startswith(rendered.text[: turn.start]) else ""
        if asked:
            # A reasoning model's prompt may open a block, such as <think>, that old turns lack.
            headers = list(filter(None, [asked, _common_start(asked, opening)]))
        else:
            # A space alone is the start of the answer's first word.
            headers = [opening if opening.strip() else ""]
        stop = self._stop.search(closing)
        tail = closing[stop.end() if stop else len(closing.rstrip()) :]
        return _Layout(headers, bool(asked), tail, has_end_of_turn=bool(closing.strip()))


def _common_start(one: str, other: str) -> str:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(character for character, _ in pairs)


def _mark(place: int) -> str:
    return f"{_MARK}{place}z"


def _with_others_marked(conversation: Conversation) -> Conversation:
    """With a mark in each message that is not the assistant's, to see where its text goes."""

    def marked(at: int, message: Message) -> Message:
        if message["role"] == "assistant" or "content" not in message:
            return message
        return {**message, "content": _append(message["content"], _mark(at))}

    messages = [marked(at, message) for at, message in enumerate(conversation.messages)]
    return Conversation(messages, conversation.variables)


def _append(content: object, mark: str) -> object:
    if isinstance(content, list):
        return [_append(part, mark) for part in content]
    if isinstance(content, dict):
        return {key: x if key == "type" else _append(x, mark) for key, x in content.items()}
    return content + mark if isinstance(content, str) else content
