"""The inputs and flags of a store. A rerun must match them, or it is refused."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxresume.data.prepare import kinds
from jaxresume.data.prepare.conversations import chat_field
from jaxresume.data.prepare.fields import DEFAULT_FIELD, text_field
from jaxresume.data.prepare.inputs import Input, first_and_count
from jaxresume.data.prepare.pieces import AnyField, Unit
from jaxresume.data.tokens.manifest import CHAT_FORMAT
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage.documents import Document


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Input]
    tokenizer: Tokenizer
    field: str | None  # None if the flag was not given
    unit: Unit | None
    eval_fraction: float
    begin: tuple[int, ...]  # the tokenizer's own tokens for the start of a text
    add_bos: bool
    # Not stored, so that the user can add the flag after the first bad record.
    skip_bad: bool
    date_is_given: bool = False  # by --chat-date

    @property
    def reader(self) -> AnyField:
        """How a record becomes a document."""
        name = DEFAULT_FIELD if self.field is None else self.field
        return chat_field(name) if self.tokenizer.chat else text_field(name)

    def to_document(self) -> Document:
        inputs = [
            {"name": os.path.basename(each.name), "kind": each.kind, "sha256": each.sha256}
            for each in self.inputs
        ]
        return {**self.settings(), "inputs": inputs}

    def settings(self) -> Document:
        text, chat = self.tokenizer.json, self.tokenizer.chat
        return {
            **({"format": CHAT_FORMAT, "chat": dataclasses.asdict(chat)} if chat else {}),
            "tokenizer": self.tokenizer.name,
            "tokenizer_sha256": text and hashlib.sha256(text.encode()).hexdigest(),
            "end_of_text": self.tokenizer.end_of_text,
            **({"begin_of_text": list(self.begin)} if self.add_bos else {}),
            "field": DEFAULT_FIELD if self.field is None else self.field,
            "document": self.unit or "line",
            "eval_fraction": self.eval_fraction,
        }


def check_inputs(request: Request) -> None:
    """Refuse inputs that the flags cannot read, and warn of flags that have no effect."""
    plain = [each.name for each in request.inputs if each.kind == "text"]
    if plain and request.tokenizer.chat:
        raise Refused(
            f"--chat finds only plain text in {first_and_count(plain)}. Name files of JSON, "
            f"Parquet or CSV whose records have the field {request.field!r}."
        )
    records = [each.name for each in request.inputs if each.kind != "text"]
    if request.field is not None and plain:
        log.warning(
            f"--field has no effect on {first_and_count(plain)}: plain text has no fields. It "
            "is for JSON, Parquet, and CSV or TSV whose header names that column."
        )
    if request.unit is not None and records:
        log.warning(
            f"--document has no effect on {first_and_count(records)}: each record there is one "
            "document. It is for plain text."
        )


def with_stored_kinds(request: Request, before: Document, settled: int | None) -> Request:
    """The request, with each file that the store already holds as plain text kept as plain text.

    Earlier releases read CSV that way, and a run in progress may depend on such a store.
    """
    inputs, kept = list(request.inputs), []
    for number, (was, source) in enumerate(zip(before["inputs"][:settled], inputs, strict=False)):
        if (
            _content(was) == ("text", source.sha256)
            and source.kind != "text"
            and kinds.suffix(source.name) not in kinds.RECORD_SUFFIXES
        ):
            inputs[number] = replace(source, kind="text")
            kept.append(source.name)
    adapted = replace(request, inputs=inputs)
    if kept and not difference(before, adapted, settled):
        log.warning(
            f"This store was begun with {first_and_count(kept)} as plain text, including the "
            "syntax, and it stays that way. To read only the --field of each record, give another "
            "--out."
        )
    return adapted


def with_stored_date(request: Request, before: Document) -> Request:
    """A template that writes today's date gets the day on which the store was begun."""
    chat, date = request.tokenizer.chat, before.get("chat", {}).get("date")
    if request.date_is_given or not (chat and chat.date and date):
        return request
    return replace(request, tokenizer=replace(request.tokenizer, chat=replace(chat, date=date)))


def difference_of_settings(before: Document, request: Request) -> str | None:
    now = request.settings()
    if ("chat" in before) != ("chat" in now):
        return "--chat" if "chat" in before else "no --chat"
    if before["tokenizer_sha256"] != now["tokenizer_sha256"]:
        return f"another tokenizer ({before['tokenizer']}, as it was then)"
    for key in ("end_of_text", "field", "document", "eval_fraction"):
        if before[key] != now[key]:
            return f"--{key.replace('_', '-')} {before[key]}, not {now[key]}"
    if before.get("begin_of_text") != now.get("begin_of_text"):
        return "--add-bos" if "begin_of_text" in before else "no --add-bos"
    if (was_chat := before.get("chat")) != (chat := now.get("chat")):
        if was_chat and chat and was_chat == {**chat, "date": was_chat["date"]}:
            return f"--chat-date {was_chat['date']}, not {chat['date']}"
        return "another chat template, or other special tokens"
    return None


def difference(before: Document, request: Request, settled: int | None) -> str | None:
    """How `request` differs from `before`. With `settled`, only that many inputs are compared."""
    if how := difference_of_settings(before, request):
        return how
    now = request.to_document()
    old, new = before["inputs"][:settled], now["inputs"][:settled]
    if len(old) != len(new):
        return f"another number of input files ({len(before['inputs'])}, not {len(now['inputs'])})"
    for was, there, source in zip(old, new, request.inputs, strict=False):
        if was["sha256"] == there["sha256"] and was["kind"] != there["kind"]:
            return f"{source.name} read as {was['kind']}, not as {there['kind']}"
        if _content(was) != _content(there):
            return f"other content ({was['name']}, as it was then) in place of {source.name}"
    return None


def _content(described: Document) -> tuple[str, str]:
    return described["kind"], described["sha256"]
