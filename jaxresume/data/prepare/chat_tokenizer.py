"""Load a tokenizer with its chat template, from the files that `transformers` reads them from."""

import contextlib
import datetime
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from jaxresume.data.chat.answers import AnswerFinder, AnswersUnknown
from jaxresume.data.chat.format import DEFAULT, TOOL_USE, ChatFormat, require_jinja
from jaxresume.data.chat.rendered import TemplateFailed
from jaxresume.data.chat.tokenizer_classes import as_transformers_loads
from jaxresume.data.tokens.pretrained import optional_file
from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage.documents import Document

ADD_TAGS = (
    "Put {% generation %} and {% endgeneration %} around the assistant's text in a copy of the "
    "template, and give that with --chat-template FILE."
)
_SETTINGS = "tokenizer_config.json"
_TEMPLATE_FILES = {
    DEFAULT: "chat_template.jinja",
    TOOL_USE: f"additional_chat_templates/{TOOL_USE}.jinja",
}
_NOT_IMPLEMENTED = ("split_special_tokens", "sanitize_control_tokens")


class NoTemplate(Refused):
    """The tokenizer's files have no chat template."""


def with_chat_format(
    tokenizer: Tokenizer, template: str | None, end_of_text: str | None, date: datetime.date | None
) -> Tokenizer:
    """The tokenizer with its chat format. The other arguments are flags, or None if not given."""
    name = tokenizer.name
    if tokenizer.json is None:
        raise Refused(
            "--chat needs the model's tokenizer, which brings the chat template. Give one, such "
            "as --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    require_jinja()
    model = _read_json(name, "config.json")
    text, settings = as_transformers_loads(tokenizer.json, _settings(name), model.get("model_type"))
    templates = _own_templates(name, settings) if template is None else _given(template, name)
    _require_usable(templates, template or name)
    ids = vocabulary(name, text)
    spelled = {number: token for token, number in ids.items()}
    special = _special_tokens(settings)
    if end_of_text is not None or "eos_token" not in special:
        special["eos_token"] = spelled[tokenizer.end_of_text]
    stops = _read_json(name, "generation_config.json").get("eos_token_id")
    stops = [tokenizer.end_of_text, *(stops if isinstance(stops, list) else [stops])]
    chat = ChatFormat(templates, special, [spelled[x] for x in stops if x in spelled])
    if chat.mentions("strftime_now"):
        chat = replace(chat, date=(date or datetime.date.today()).isoformat())
    elif date:
        log.warning("--chat-date has no effect: this chat template does not ask for the date.")
    _require_tokens(name, settings, chat, ids)
    stop_tokens = sorted({*chat.stop_tokens, *_end_of_turn(chat, text)})
    return replace(tokenizer, json=text, chat=replace(chat, stop_tokens=stop_tokens))


def _read_json(name: str, file: str) -> Document:
    try:
        return {**json.loads(optional_file(name, file) or "{}")}
    except (ValueError, TypeError) as error:
        raise Refused(f"The {file} of {name} is not a JSON object. Fix it.") from error


def _settings(name: str) -> Document:
    settings = _read_json(name, _SETTINGS)
    if "added_tokens_decoder" not in settings:
        settings |= _read_json(name, "special_tokens_map.json")
    for key in _NOT_IMPLEMENTED:
        if settings.get(key):
            raise Refused(
                f"The {_SETTINGS} of {name} sets {key}, which --chat does not implement. Name a "
                "copy of the tokenizer without that key."
            )
    return settings


def _special_tokens(settings: Document) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _own_templates(name: str, settings: Document) -> dict[str, str]:
    """The tokenizer's templates by name: from its .jinja files, or else from its settings."""
    in_files = {key: optional_file(name, file) for key, file in _TEMPLATE_FILES.items()}
    found = {key: _with_line_feeds(text) for key, text in in_files.items() if text}
    if found := found or _in_settings(settings, name):
        return {key: found[key] for key in _TEMPLATE_FILES if key in found} or found
    raise NoTemplate(
        f"{name} has no chat template, as is usual for a base model. Name its instruct model as "
        "--tokenizer, or give --chat-template with a Jinja file, or with a model that has one."
    )


def _in_settings(settings: Document, name: str) -> dict[str, str]:
    value = settings.get("chat_template") or {}
    with contextlib.suppress(KeyError, TypeError):
        if isinstance(value, list):
            value = {each["name"]: each["template"] for each in value}
        templates = {DEFAULT: value} if isinstance(value, str) else {**value}
        if all(isinstance(source, str) for source in templates.values()):
            return templates
    raise Refused(
        f"The chat_template in the {_SETTINGS} of {name} must be text, or a list of objects with a "
        "name and a template. Fix it."
    )


def _given(template: str, tokenizer: str) -> dict[str, str]:
    """The templates of --chat-template: a file, one of the tokenizer's own, or another model's."""
    path = Path(template).expanduser()
    if path.is_file():
        if path.suffix == ".json":
            return _in_settings(_read_json(template, path.name), template)
        return {DEFAULT: _with_line_feeds(optional_file(template, path.name) or "")}
    if source := _in_settings(_settings(tokenizer), tokenizer).get(template):
        return {DEFAULT: source}
    is_model_name = template.count("/") == 1 and path.suffix not in (".jinja", ".j2", ".json")
    if not (path.is_dir() or is_model_name):
        raise Refused(
            f"--chat-template {template[:80]} is not a file, a folder or a model, and {tokenizer} "
            "has no template of that name. Name a Jinja file."
        )
    return _own_templates(template, _settings(template))


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n")


def _require_usable(templates: Mapping[str, str], name: str) -> None:
    from jaxresume.data.chat.sandbox import syntax_error

    if not templates.get(DEFAULT, "").strip():
        others = ", ".join(sorted(templates.keys() - {DEFAULT}))
        way_out = f"Choose with --chat-template NAME from: {others}" if others else "Name another"
        raise Refused(f"{name} has no default chat template. {way_out}.")
    for source in templates.values():
        if problem := syntax_error(source):
            raise Refused(
                f"The chat template of {name} is not valid Jinja, at {problem.rstrip('.')}. "
                "Give a corrected one with --chat-template FILE."
            )


def _require_tokens(
    name: str, settings: Document, chat: ChatFormat, ids: Mapping[str, int]
) -> None:
    """Refuse a template that uses a special token which the vocabulary lacks."""
    # transformers would add the token to the vocabulary. Here it would be split into pieces.
    listed = [each.get("content") for each in settings.get("added_tokens_decoder", {}).values()]
    used = [token for token in listed if token and chat.mentions(token)]
    used += [token for key, token in chat.special_tokens.items() if chat.mentions(key)]
    if missing := [token for token in used if token and token not in ids]:
        raise Refused(
            f"The chat template uses the token {missing[0]!r}, which the tokenizer.json of {name} "
            "lacks. Write a complete one with transformers: "
            "AutoTokenizer.from_pretrained(...).save_pretrained(folder)."
        )


def _end_of_turn(chat: ChatFormat, tokenizer_json: str) -> list[str]:
    """The token with which the template ends an answer. Gemma's is not its end-of-text token."""
    try:
        answer = AnswerFinder(chat).sample_answer().rstrip()
    except (TemplateFailed, AnswersUnknown):
        return []  # Real conversations may still work. Each one that fails is a bad record.
    added = [token["content"] for token in json.loads(tokenizer_json).get("added_tokens") or ()]
    endings = [token for token in (*chat.stop_tokens, *added) if answer.endswith(token)]
    if not endings:
        log.warning(
            "The chat template ends the assistant's text with no special token, so the model will "
            "not learn to stop. To change that, give another with --chat-template FILE."
        )
    return sorted(endings, key=len)[-1:]
