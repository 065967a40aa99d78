"""What `prepare` reports of a finished store, or of a finished part of one."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from jaxresume.data.prepare.bad_records import Skipped
from jaxresume.data.prepare.shares import Shard
from jaxresume.data.tokens import parts, store
from jaxresume.data.tokens.chat_counts import ChatCounts
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.storage import cache, files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path


@dataclass(frozen=True)
class Split:
    """The training data or the evaluation data of a store."""

    path: str
    documents: int  # or conversations
    tokens: int
    fingerprint: str
    chat: ChatCounts | None


@dataclass(frozen=True)
class Part:
    number: int
    count: int
    missing: list[int]  # the parts that are not finished
    whole: "Prepared | None"  # once none is missing


@dataclass(frozen=True)
class Prepared:
    """The counts and the fingerprint cover both splits. With a `part`, they are that part's."""

    documents: int
    tokens: int
    fingerprint: str
    tokenizer: str
    vocab_size: int
    train: Split
    eval: Split | None
    skipped: int  # bad records
    first_skipped: str | None
    chat_date: str | None  # if the chat template writes the date
    part: Part | None = None


def of_store(tokenizer: Tokenizer, folders: Sequence[Path], skipped: Skipped) -> Prepared:
    with cache.limited_to(0):  # This machine may never train on it.
        found = [store.find(os.fspath(folder), verify_up_to=0) for folder in folders]
    splits = [
        Split(x.name, x.manifest["documents"], x.manifest["tokens"], x.fingerprint, x.chat)
        for x in found
    ]
    if "skipped" in found[0].manifest:
        skipped = Skipped(**found[0].manifest["skipped"])
    return _prepared(tokenizer, splits, skipped)


def of_part(
    tokenizer: Tokenizer, folders: Sequence[Path], shard: Shard, manifests: Sequence[Document]
) -> Prepared:
    skipped = Skipped(**manifests[0]["skipped"])
    missing = sorted({x for each in folders for x in parts.missing(files.names(each), shard.count)})
    whole = None if missing else of_store(tokenizer, folders, skipped)
    if whole and shard.count == 1:
        return whole
    splits = []
    for folder, own in zip(folders, manifests, strict=True):
        documents, tokens = (
            sum(x[key] for x in own["segments"]) for key in ("documents", "tokens")
        )
        splits.append(
            Split(os.fspath(folder), documents, tokens, parts.digest(own["segments"]), None)
        )
    part = Part(shard.number, shard.count, missing, whole)
    return dataclasses.replace(_prepared(tokenizer, splits, skipped), part=part)


def _prepared(tokenizer: Tokenizer, splits: Sequence[Split], skipped: Skipped) -> Prepared:
    train, held_out = splits[0], splits[1] if len(splits) > 1 else None
    joint = hashlib.sha256("".join(split.fingerprint for split in splits).encode()).hexdigest()[:32]
    return Prepared(
        documents=sum(split.documents for split in splits),
        tokens=sum(split.tokens for split in splits),
        fingerprint=joint if held_out else train.fingerprint,
        tokenizer=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        train=train,
        eval=held_out,
        skipped=skipped.count,
        first_skipped=skipped.first,
        chat_date=tokenizer.chat.date if tokenizer.chat else None,
    )
