"""Warn when documents get other tokens at their ends than the model is likely to expect."""

from collections.abc import Sequence

from jaxresume.data.prepare.fields import CHAT_HINT, spells_messages
from jaxresume.data.prepare.request import Request


class SpecialTokenWarnings:
    """Adds warnings to `found`, keyed by subject. None means: checked, and nothing to warn of."""

    def __init__(self, request: Request, found: dict[str, str | None]) -> None:
        self._tokenizer, self._found = request.tokenizer, found
        self._missing_begin = () if request.add_bos else request.begin
        # No text spells the end token of the bytes tokenizer.
        end = self._tokenizer.decode([self._tokenizer.end_of_text]) if self._tokenizer.json else ""
        self._end = end.strip()
        self._may_be_chat = True

    def check(self, texts: Sequence[str], name: str) -> None:
        if self._may_be_chat and texts and spells_messages(texts[0]):
            self._found["chat"] = (
                f"{name} has messages in JSON, which are read as plain text. {CHAT_HINT}"
            )
            self._may_be_chat = False
        if self._missing_begin and texts:
            self._check_begin(texts[0])
        if self._end and any(map(self._has_end, texts)):
            self._found["EOS"] = (
                f"{name} has documents that already end with the end-of-text token (EOS) "
                f"{self._end!r}. Each document gets one more, so these end with it twice. "
                "Remove it from the text to have it once."
            )
            self._end = ""

    def _check_begin(self, text: str) -> None:
        begin, self._missing_begin = self._missing_begin, ()
        self._found["BOS"] = None
        if tuple(self._tokenizer.encode(text)[: len(begin)]) != begin:
            self._found["BOS"] = (
                f"The tokenizer {self._tokenizer.name} normally puts the beginning-of-text token "
                f"(BOS) {self._tokenizer.decode(begin)!r} before a text, and this store leaves it "
                "out. To add it, give --add-bos and a new folder."
            )

    def _has_end(self, text: str) -> bool:
        text, end = text.rstrip(), [self._tokenizer.end_of_text]
        return text.endswith(self._end) and self._tokenizer.encode(text)[-1:] == end
