"""Text to token ids and back: by UTF-8 bytes, or by a Hugging Face `tokenizer.json`."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jaxresume import extras
from jaxresume.data.chat.format import DEFAULT, ChatFormat
from jaxresume.data.chat.rendered import Conversation, TemplateFailed
from jaxresume.errors import Refused
from jaxresume.storage.documents import Document

if TYPE_CHECKING:
    from tokenizers import Encoding


@dataclass(frozen=True)
class Tokenizer:
    """Two tokenizers with the same `fingerprint` mean the same text by each id."""

    name: str
    vocab_size: int
    fingerprint: str
    end_of_text: int
    json: str | None = field(default=None, repr=False)
    begin: tuple[int, ...] = ()  # what `prepare --add-bos` put before each document
    chat: ChatFormat | None = field(default=None, repr=False)  # only that of a chat store

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a text or, for a chat, an answer. `end_of_text` is the first."""
        if self.chat is None or self.json is None:
            return (self.end_of_text,)
        ids = vocabulary(self.name, self.json)
        return tuple(dict.fromkeys([self.end_of_text, *(ids[x] for x in self.chat.stop_tokens)]))

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, with none added."""
        ids: list[int] = self.encode_documents([text])[0][:-1].tolist()
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens that a model should continue, in the form that it was trained on.

        For a chat, `text` is the user's turn, and the assistant's header follows it.
        """
        if self.chat is None:
            ids: list[int] = self.encode_documents([text], self.begin)[0][:-1].tolist()
            return ids
        conversation = Conversation([{"role": "user", "content": text}])
        try:
            return self.encode(self.chat.render(conversation, add_generation_prompt=True).text)
        except TemplateFailed as error:
            raise Refused(
                f"The chat template of {self.name} fails on the prompt {text!r}: {error}"
            ) from error

    def encode_with_offsets(
        self, texts: Sequence[str]
    ) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Each text's own tokens, and the characters that each of them stands for."""
        return [(encoding.ids, encoding.offsets) for encoding in self._encodings(texts)]

    def encode_documents(
        self, texts: Sequence[str], begin: Sequence[int] = ()
    ) -> tuple[np.ndarray, NDArray[np.int64]]:
        """The tokens of all texts joined, each followed by `end_of_text`, and the length of each.

        The tokens `begin` go before each text that does not start with them already.
        """
        rows: Sequence[Sequence[int]]
        if self.json is None:
            assert not begin, "The bytes tokenizer has no such token."
            rows = encoded = [text.encode() + b"\xff" for text in texts]
            tokens = np.frombuffer(b"".join(encoded), self.dtype)
        else:
            rows = [[*encoding.ids, self.end_of_text] for encoding in self._encodings(texts)]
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

    def files(self) -> dict[str, bytes]:
        """By name, the files from which `transformers` loads this tokenizer. Bytes have none."""
        if self.json is None:
            return {}
        spelled = {number: token for token, number in vocabulary(self.name, self.json).items()}
        # With this class, transformers uses tokenizer.json as it is.
        config: Document = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": spelled[self.end_of_text],
        }
        if self.chat is None:
            config["bos_token"] = spelled[self.begin[0] if self.begin else self.end_of_text]
        else:
            templates = self.chat.templates
            named = [{"name": name, "template": source} for name, source in templates.items()]
            config |= self.chat.special_tokens
            config["chat_template"] = named if len(named) > 1 else templates[DEFAULT]
        return {
            "tokenizer.json": self.json.encode(),
            "tokenizer_config.json": json.dumps(config, indent=1).encode(),
        }

    def _encodings(self, texts: Sequence[str]) -> list["Encoding"]:
        assert self.json is not None, "The bytes tokenizer needs no engine."
        engine = _engine(self.name, self.json)
        try:
            return list(engine.encode_batch(texts, add_special_tokens=False))
        except Exception as error:  # The library has no exception type of its own.
            raise Refused(
                f"The tokenizer {self.name} cannot encode the text: {error}. Use another."
            ) from error


BYTES = Tokenizer("bytes", vocab_size=256, fingerprint="bytes", end_of_text=0xFF)


def from_json(
    name: str, text: str, end_of_text: int, tokens: Mapping[str, int] | None = None
) -> Tokenizer:
    """The tokenizer with this `tokenizer.json`. Pass its `vocabulary` as `tokens`, if known."""
    tokens = tokens or vocabulary(name, text)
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
            f"{name} is not a Hugging Face tokenizer: it is not JSON with a model and a "
            "vocabulary. Name a tokenizer.json, a folder that holds one, or a model on the Hub."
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
