"""What `prepare` reports of a finished store."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxresume.data.prepare.bad_records import Skipped
from jaxresume.data.tokens import store
from jaxresume.data.tokens.chat_counts import ChatCounts
from jaxresume.data.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Part:
    path: str
    documents: int  # or conversations
    tokens: int
    fingerprint: str
    chat: ChatCounts | None


@dataclass(frozen=True)
class Prepared:
    """The counts and the fingerprint cover both parts."""

    documents: int
    tokens: int
    fingerprint: str
    tokenizer: str
    vocab_size: int
    train: Part
    eval: Part | None
    skipped: int  # bad records
    first_skipped: str | None
    chat_date: str | None  # if the chat template writes the date


def summarize(tokenizer: Tokenizer, folders: Sequence[Path], skipped: Skipped) -> Prepared:
    parts = [_part(str(folder)) for folder in folders]
    train, held_out = parts[0], parts[1] if len(parts) > 1 else None
    joint = hashlib.sha256("".join(part.fingerprint for part in parts).encode()).hexdigest()[:32]
    return Prepared(
        documents=sum(part.documents for part in parts),
        tokens=sum(part.tokens for part in parts),
        fingerprint=joint if held_out else train.fingerprint,
        tokenizer=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        train=train,
        eval=held_out,
        skipped=skipped.count,
        first_skipped=skipped.first,
        chat_date=tokenizer.chat.date if tokenizer.chat else None,
    )


def _part(folder: str) -> Part:
    found = store.find(folder, verify_up_to=0)
    manifest = found.manifest
    return Part(folder, manifest["documents"], manifest["tokens"], found.fingerprint, found.chat)
