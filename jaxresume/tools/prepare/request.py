"""What a store is made from, so that a rerun can be told from another command."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.storage.documents import Document
from jaxresume.tools.prepare.inputs import Input
from jaxresume.tools.prepare.texts import Unit


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Input]
    tokenizer: Tokenizer
    field: str
    unit: Unit
    eval_fraction: float

    def to_document(self) -> Document:
        text = self.tokenizer.json
        return {
            "tokenizer": self.tokenizer.name,
            "tokenizer_sha256": text and hashlib.sha256(text.encode()).hexdigest(),
            "end_of_text": self.tokenizer.end_of_text,
            "field": self.field,
            "document": self.unit,
            "eval_fraction": self.eval_fraction,
            "inputs": [
                {"name": os.path.basename(each.name), "kind": each.kind, "sha256": each.sha256}
                for each in self.inputs
            ],
        }


def difference(before: Document, request: Request, settled: int | None) -> str | None:
    """How `request` differs from `before`. With `settled`, only so many inputs must be the same."""
    now = request.to_document()
    if before["tokenizer_sha256"] != now["tokenizer_sha256"]:
        return f"another tokenizer ({before['tokenizer']}, as it was then)"
    for key in ("end_of_text", "field", "document", "eval_fraction"):
        if before[key] != now[key]:
            return f"--{key.replace('_', '-')} {before[key]}, not {now[key]}"
    old, new = before["inputs"][:settled], now["inputs"][:settled]
    if len(old) != len(new):
        return f"another number of input files ({len(before['inputs'])}, not {len(now['inputs'])})"
    for was, there, source in zip(old, new, request.inputs, strict=False):
        if _content(was) != _content(there):
            return f"other content ({was['name']}, as it was then) in place of {source.name}"
    return None


def _content(described: dict[str, Any]) -> tuple[str, str]:
    return described["kind"], described["sha256"]
