"""From conversations to their text, and to tokens with a mask of those that count in the loss."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.chat.answers import AnswerFinder, Answers, AnswersUnknown
from jaxresume.data.chat.format import ChatFormat
from jaxresume.data.chat.rendered import Conversation, Span, TemplateFailed
from jaxresume.data.prepare.bad_records import BadRecord
from jaxresume.data.prepare.chat_tokenizer import ADD_TAGS
from jaxresume.data.prepare.conversations import USUAL_ROLES, ChatRecord
from jaxresume.data.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Transcript:
    """A conversation as the template writes it."""

    text: str
    counted: Sequence[Span]
    identity: str  # decides whether it is held out, whatever the template and the date


class Transcriber:
    """Applies the chat template to records. Adds its warnings to `found`, keyed by subject."""

    def __init__(self, chat: ChatFormat, found: dict[str, str | None]) -> None:
        self._chat, self._finder, self._found = chat, AnswerFinder(chat), found

    def transcribe(self, record: ChatRecord) -> Transcript | BadRecord:
        try:
            answers = self._finder.find(record.conversation)
            counted = _counted(record.conversation, answers)
        except TemplateFailed as error:
            return BadRecord(record.where, self._failure(record.conversation, error))
        except AnswersUnknown as error:
            problem = f"the chat template does not show which text is the assistant's: {error}."
            return BadRecord(record.where, f"{problem} {ADD_TAGS}")
        if not any(start < end and end > 1 for start, end in counted):
            problem = "nothing in it would count in the loss: each answer is empty or has weight 0."
            return BadRecord(record.where, problem)
        if _prints_a_list(record.conversation, answers.text):
            problem = "a message's content is a list of parts, and the chat template takes text."
            return BadRecord(record.where, f"{problem} Join the parts.")
        for concern in self._concerns(record.conversation, answers):
            warning = f"{record.where}: {concern}. Later records may have the same problem."
            self._found.setdefault(concern, warning)
        return Transcript(answers.text, counted, record.spelled)

    def _failure(self, conversation: Conversation, error: TemplateFailed) -> str:
        """Why the template failed, and the way out."""
        messages = conversation.messages
        lacking = [at for at, message in enumerate(messages, start=1) if "content" not in message]
        filled = [{"content": "", **message} for message in messages]
        if not (lacking and self._renders(Conversation(filled, conversation.variables))):
            advice = "Correct the record, or give another template with --chat-template FILE."
            return f"the chat template fails on it: {str(error).rstrip('.')}. {advice}"
        problem = f"message {lacking[0]} has tool calls, and its content is null or missing"
        if self._chat.mentions("tool_calls"):
            return f'{problem}. The chat template needs text there. Write "content": "".'
        return (
            f"{problem}. The chat template writes only content, and no tool calls. Give one that "
            "does with --chat-template FILE, or write the calls as text in the content."
        )

    def _renders(self, conversation: Conversation) -> bool:
        try:
            self._chat.render(conversation)
        except TemplateFailed:
            return False
        return True

    def _concerns(self, conversation: Conversation, answers: Answers) -> Iterator[str]:
        keys = [key for key, value in conversation.variables.items() if value != []]
        if any(message.get("tool_calls") for message in conversation.messages):
            keys.append("tool_calls")
        unused = [repr(key) for key in keys if not self._chat.mentions(key)]
        unused += [f"a message with the role {role!r}" for role in answers.unused_roles]
        for what in unused:
            yield f"the chat template leaves out {what}, so the model will not see it"
        for role in (message["role"] for message in conversation.messages):
            if role not in USUAL_ROLES:
                yield f"the role {role!r} is unusual, and only 'assistant' counts in the loss"


def _counted(conversation: Conversation, answers: Answers) -> list[Span]:
    """The answers, without those whose message has `"weight": 0`."""
    weights = [conversation.messages[at].get("weight", 1) for at in conversation.assistant_places]
    if all(weights):
        return answers.spans
    if len(weights) != len(answers.spans):
        raise AnswersUnknown("a weight of 0 needs one generation tag for each answer")
    return list(itertools.compress(answers.spans, weights))


def _prints_a_list(conversation: Conversation, text: str) -> bool:
    """Whether the template has written a list of parts in Python's syntax."""
    contents = [m.get("content") for m in conversation.messages if m["role"] != "tool"]
    return any(isinstance(content, list) and str(content) in text for content in contents)


def encode(
    tokenizer: Tokenizer, transcripts: Sequence[Transcript]
) -> tuple[np.ndarray, NDArray[np.int64], NDArray[np.bool_]]:
    """The tokens of all transcripts joined, the length of each, and the loss mask.

    As in `transformers`, a token counts if any of its characters does.
    """
    encoded = tokenizer.encode_with_offsets([transcript.text for transcript in transcripts])
    masks = []
    for transcript, (_, offsets) in zip(transcripts, encoded, strict=True):
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        mask = np.zeros(len(starts), bool)
        for span in transcript.counted:
            mask |= (starts < span.end) & (ends > span.start)
        mask[:1] = False  # No token comes before it, so it cannot be predicted.
        masks.append(mask)
    tokens = np.fromiter(itertools.chain.from_iterable(ids for ids, _ in encoded), tokenizer.dtype)
    return tokens, np.fromiter(map(len, masks), np.int64), np.concatenate(masks)
