"""Text to token ids and back: by UTF-8 bytes, or by a Hugging Face `tokenizer.json`."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxresume import extras
from jaxresume.errors import Refused
from jaxresume.storage.documents import Document


@dataclass(frozen=True)
class Tokenizer:
    """Two tokenizers with the same `fingerprint` mean the same text by each id."""

    name: str
    vocab_size: int
    fingerprint: str
    end_of_text: int
    json: str | None = field(default=None, repr=False)

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, with none added."""
        ids: list[int] = self.encode_documents([text])[0][:-1].tolist()
        return ids

    def encode_documents(
        self, texts: Sequence[str], begin: Sequence[int] = ()
    ) -> tuple[np.ndarray, NDArray[np.int64]]:
        """All their tokens in a row, each text followed by `end_of_text`, and each one's count.

        The tokens `begin` go before each text that does not start with them already.
        """
        rows: Sequence[Sequence[int]]
        if self.json is None:
            assert not begin, "The bytes tokenizer has no such token."
            rows = encoded = [text.encode() + b"\xff" for text in texts]
            tokens = np.frombuffer(b"".join(encoded), self.dtype)
        else:
            engine = _engine(self.name, self.json)
            try:
                encodings = engine.encode_batch(texts, add_special_tokens=False)
            except Exception as error:  # The library has no exception type of its own.
                raise Refused(
                    f"The tokenizer {self.name} cannot encode the text: {error}. Use another."
                ) from error
            rows = [[*encoding.ids, self.end_of_text] for encoding in encodings]
            if begin:
                rows = [row if row[: len(begin)] == [*begin] else [*begin, *row] for row in rows]
            tokens = np.fromiter(itertools.chain.from_iterable(rows), self.dtype)
        return tokens, np.fromiter(map(len, rows), np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out, and a character that was cut becomes U+FFFD."""
        numbers = [int(number) for number in ids]
        if self.json is None:
            return bytes(numbers).replace(b"\xff", b"<|endoftext|>").decode(errors="replace")
        return str(_engine(self.name, self.json).decode(numbers, skip_special_tokens=False))


BYTES = Tokenizer("bytes", vocab_size=256, fingerprint="bytes", end_of_text=0xFF)


def from_json(name: str, text: str, end_of_text: int) -> Tokenizer:
    tokens = vocabulary(name, text)
    meaning = json.dumps([end_of_text, sorted(tokens.items())])
    fingerprint = hashlib.sha256(meaning.encode()).hexdigest()[:32]
    return Tokenizer(name, max(tokens.values()) + 1, fingerprint, end_of_text, text)


def vocabulary(name: str, text: str) -> dict[str, int]:
    """Each token's id, from the text of a `tokenizer.json`."""
    try:
        described = json.loads(text)
        tokens = described["model"]["vocab"]
        if isinstance(tokens, list):  # A Unigram model lists [token, score] in the order of ids.
            tokens = {token: number for number, (token, _) in enumerate(tokens)}
        added = described.get("added_tokens") or ()
        return {**tokens, **{token["content"]: token["id"] for token in added}}
    except (ValueError, KeyError, TypeError) as error:
        raise Refused(
            f"{name} is no Hugging Face tokenizer: it is not JSON with a model and a vocabulary. "
            "Name a tokenizer.json, a folder that holds one, or a model on the Hub."
        ) from error


@functools.lru_cache(maxsize=4)
def _engine(name: str, text: str) -> Any:
    tokenizers = extras.require("tokenizers", "text", f"The tokenizer {name}")
    described: Document = {**json.loads(text), "truncation": None, "padding": None}
    if described["model"].get("dropout"):  # It would skip merges at random.
        described["model"]["dropout"] = None
    try:
        loaded = tokenizers.Tokenizer.from_str(json.dumps(described))
        # From version 1 on, only a compiled tokenizer encodes.
        return loaded.compile() if hasattr(loaded, "compile") else loaded
    except Exception as error:
        raise Refused(
            f"tokenizers {tokenizers.__version__} cannot load {name}: {error}. "
            "Upgrade that package, or use another tokenizer."
        ) from error
