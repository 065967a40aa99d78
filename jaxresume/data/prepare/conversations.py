"""From a record to a conversation that a template can be given."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from jaxresume.data.chat.rendered import Conversation, Message
from jaxresume.data.prepare.bad_records import MAX_CHARACTERS, TOO_LONG, BadRecord
from jaxresume.data.prepare.fields import Field

_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
_LISTS = ("tools", "documents")
_VARIABLES = "chat_template_kwargs"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_PLAIN_ROLES = ("system", "user", "assistant")
USUAL_ROLES = (*_PLAIN_ROLES, "developer", "tool", "ipython", "function")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class ChatRecord:
    where: str
    conversation: Conversation
    spelled: str  # the same for the same conversation, whatever file it came from


class _Invalid(Exception):
    """The record is not a conversation. The message says why."""


def chat_field(name: str) -> Field[ChatRecord]:
    def read(record: Mapping[str, object], where: str) -> ChatRecord | BadRecord:
        try:
            conversation = Conversation(_messages(record[name], name), _variables(record))
            return ChatRecord(where, conversation, _spelled(conversation))
        except _Invalid as error:
            return BadRecord(where, str(error))

    return Field(name, read, optional=(*_LISTS, _VARIABLES), example=_EXAMPLE)


def _messages(value: object, field: str) -> list[Message]:
    value = _decoded(value, field)
    if not isinstance(value, list) or not value:
        raise _Invalid(f"{field!r} is {_kind(value)}. It must be a list such as {_EXAMPLE}.")
    messages = [_message(each, f"message {at}") for at, each in enumerate(value, start=1)]
    roles = dict.fromkeys(repr(message["role"]) for message in messages)
    if "'assistant'" not in roles:
        raise _Invalid(
            f"no message has the role 'assistant', so nothing would count in the loss. The roles "
            f"are {', '.join(roles)}. Add the answer, or rename its role."
        )
    return messages


def _message(value: object, name: str) -> Message:
    """The message as `transformers` passes it to a template, without the keys that are null."""
    if not isinstance(value, dict):
        raise _Invalid(f"{name} is {_kind(value)}. It must be an object with a role and content.")
    message = {key: each for key, each in value.items() if each is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, name)
    if not isinstance(role := message.get("role"), str) or not role:
        raise _Invalid(f"the role of {name} is {_kind(role)}. Give it one, such as 'user'.")
    if role not in USUAL_ROLES and (usual := role.strip(" .:").lower()) in USUAL_ROLES:
        raise _Invalid(f"the role of {name} is {role!r}, which no template knows. Write {usual!r}.")
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    _check_content(message, name)
    if message.get("weight", 1) not in (0, 1):
        raise _Invalid(f"the weight of {name} is {message['weight']!r}. It must be 0 or 1.")
    return message


def _from_sharegpt(message: dict[str, object], name: str) -> dict[str, object]:
    speaker = str(message.pop("from"))
    if (role := _SHAREGPT_ROLES.get(speaker, speaker)) not in _PLAIN_ROLES:
        raise _Invalid(
            f"{name} is from {speaker!r}. Of ShareGPT's speakers, only system, human and gpt are "
            "read. Write the others with role, content and tool_calls, as transformers takes them."
        )
    content = {"content": message.pop("value")} if "value" in message else {}
    return {"role": role, **content, **message}


def _check_content(message: Message, name: str) -> None:
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return
    if content is not None and message["role"] not in _PLAIN_ROLES:
        return  # A tool's result may be any JSON value.
    if not (isinstance(content, list) and content and all(isinstance(x, dict) for x in content)):
        raise _Invalid(f"the content of {name} is {_kind(content)}. It must be text.")
    if others := [part.get("type") for part in content if part.get("type") != "text"]:
        raise _Invalid(f"{name} has a part of the type {others[0]!r}. Only text can be trained on.")


def _variables(record: Mapping[str, object]) -> dict[str, object]:
    given = {key: _decoded(record.get(key), key) for key in (*_LISTS, _VARIABLES)}
    others = given.pop(_VARIABLES) or {}
    if not isinstance(others, dict):
        raise _Invalid(f"{_VARIABLES!r} is {_kind(others)}. It must be an object.")
    for key, value in given.items():
        is_list = isinstance(value, list) and all(isinstance(each, dict) for each in value)
        if value is not None and not is_list:
            raise _Invalid(f"{key!r} goes to the template, and must be a list of objects.")
    return {key: value for key, value in [*others.items(), *given.items()] if value is not None}


def _decoded(value: object, field: str) -> object:
    """Parse a field that is a string of JSON, as in a table and in some JSON and Parquet files."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise _Invalid(
            f"{field!r} is text that is not JSON ({error}): {value[:30]!r}. Write it with "
            "json.dumps; or, if it is plain text, leave out --chat."
        ) from None


def _spelled(conversation: Conversation) -> str:
    try:
        whole = [conversation.messages, conversation.variables]
        text = json.dumps(whole, ensure_ascii=False, sort_keys=True)
        text.encode()
    except UnicodeEncodeError as error:
        half = f"half of a surrogate pair, {error.object[error.start]!a}"
        raise _Invalid(f"it has {half}, which is no character. Remove it.") from None
    except (TypeError, RecursionError) as error:
        raise _Invalid(f"it must hold only what JSON can hold: {error}.") from None
    if len(text) > MAX_CHARACTERS:
        raise _Invalid(f"it is {TOO_LONG}. Split it into several records.")
    return text


def _kind(value: object) -> str:
    if value is None:
        return "missing or null"
    return "empty" if value in ([], "") else f"of type {type(value).__name__}"
