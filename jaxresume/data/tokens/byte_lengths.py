"""How many bytes of text each token stands for, where a tokenizer's description shows it."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.sources import TextWindows
from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.storage.documents import Document

_SPACE = "▁"  # as SentencePiece spells it
_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Byte-level BPE spells these bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {*map(chr, _PRINTABLE), *map(chr, range(256, 512 - len(_PRINTABLE)))}
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPENDS = {"type": "Prepend", "prepend": _SPACE}


@dataclass(frozen=True)
class ByteLengths:
    """Arrays with a value for each token id.

    Some tokenizers put a space before each text. So a token with a `leading_space` has one byte
    less when it follows a token that is `before_added_space`.
    """

    lengths: NDArray[np.int32]
    leading_space: NDArray[np.bool_]
    before_added_space: NDArray[np.bool_]


@dataclass(frozen=True)
class _Spelling:
    """How a vocabulary spells text."""

    length: Callable[[str], int]
    space: str
    adds_space: str  # "never", before the "first" piece of a text, or "always" after added tokens


def of_source(source: object) -> ByteLengths | None:
    """The byte lengths of a source's tokens. None if its tokenizer does not reveal them."""
    tokenizer = getattr(source, "tokenizer", None)
    if not isinstance(tokenizer, Tokenizer):
        return None
    if tokenizer.json is not None:
        return _of_tokenizer(tokenizer, json.loads(tokenizer.json))
    lengths, none = np.ones(tokenizer.vocab_size, np.int32), np.zeros(tokenizer.vocab_size, bool)
    if not isinstance(source, TextWindows):  # In a plain file, that value is a byte like any other.
        lengths[tokenizer.end_of_text] = 0
    return ByteLengths(lengths, none, none)


def _of_tokenizer(tokenizer: Tokenizer, described: Document) -> ByteLengths | None:
    ids = vocabulary(tokenizer.name, tokenizer.json or "")
    spelling, added = _spelling(described, set(ids)), described.get("added_tokens") or []
    if spelling is None or any(_swallows_spaces(token, described) for token in added):
        return None
    lengths = np.zeros(tokenizer.vocab_size, np.int32)
    leading_space, before_added_space = np.zeros((2, tokenizer.vocab_size), bool)
    lengths[[*ids.values()]] = [*map(spelling.length, ids)]
    leading_space[[*ids.values()]] = [token.startswith(spelling.space) for token in ids]
    for token in added:
        # It is spelled as plain text, also in a byte-level vocabulary.
        lengths[token["id"]] = 0 if token.get("special") else _length_of_text(token["content"])
        before_added_space[token["id"]] = spelling.adds_space == "always"
    edges = [tokenizer.end_of_text, *tokenizer.begin]
    lengths[[*edges, *tokenizer.stop_tokens]] = 0
    before_added_space[edges] = spelling.adds_space != "never"
    return ByteLengths(lengths, leading_space, before_added_space)


def _spelling(described: Document, tokens: set[str]) -> _Spelling | None:
    """How the tokenizer spells text. None if a step is unknown, or may drop or rewrite text."""
    model = described["model"]
    # NFC leaves nearly all real text as it is.
    normalizers = [x for x in _steps(described.get("normalizer")) if x["type"] != "NFC"]
    splitters = [*_steps(described.get("pre_tokenizer"))]
    spellers = [step for step in splitters if not _only_splits(step)]
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type", "BPE") not in ("BPE", "Unigram") or marks_words or len(spellers) > 1:
        return None
    speller = spellers[0] if spellers else {"type": None}
    adds_space = _adds_space(speller)
    if adds_space == "always" and speller is not splitters[0]:
        return None  # It adds one to each piece that the earlier steps have cut.
    if speller["type"] == "ByteLevel":
        has_unknown = model.get("unk_token") or model.get("unk_id") is not None
        is_whole = not normalizers and (not has_unknown or tokens >= _BYTE_LEVEL)
        return _Spelling(len, chr(256 + ord(" ")), adds_space) if is_whole else None
    is_whole = (
        speller["type"] in (None, "Metaspace")
        and speller.get("replacement", _SPACE) == _SPACE
        and all(step in (_MARKS_SPACES, _PREPENDS) for step in normalizers)
        and model.get("byte_fallback")
        and all(f"<0x{x:02X}>" in tokens or (x < 128 and chr(x) in tokens) for x in range(256))
    )
    adds_space = "always" if _PREPENDS in normalizers else adds_space
    return _Spelling(_length_of_piece, _SPACE, adds_space) if is_whole else None


def _steps(step: Document | None) -> Iterator[Document]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
    elif step:
        yield step


def _only_splits(step: Document) -> bool:
    return step["type"] in ("Split", "Punctuation", "Digits") and step.get("behavior") != "Removed"


def _adds_space(step: Document) -> str:
    if step["type"] is None or not step.get("add_prefix_space", True):
        return "never"
    return str(step.get("prepend_scheme", "always"))


def _swallows_spaces(token: Document, described: Document) -> bool:
    """Whether this added token takes in spaces around it. Special ones are rare in a text."""
    is_prepended = token.get("normalized") and _PREPENDS in _steps(described.get("normalizer"))
    return bool(token.get("lstrip") or token.get("rstrip") or is_prepended) and not token["special"]


def _length_of_piece(token: str) -> int:
    return 1 if _ONE_BYTE.fullmatch(token) else _length_of_text(token)


def _length_of_text(token: str) -> int:
    return len(token.replace(_SPACE, " ").encode())
