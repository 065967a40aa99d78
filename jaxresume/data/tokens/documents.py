"""Tokens with the ends of their documents: what windows and packed records are made from."""

from typing import Protocol

import numpy as np

from jaxresume.data.changes.watch import Watch
from jaxresume.data.sources import Rows
from jaxresume.data.tokens.chat_counts import ChatCounts
from jaxresume.data.tokens.ends import Ends
from jaxresume.data.tokens.tokenizer import Tokenizer


class Documents(Protocol):
    """`store.Store` implements this, and documents each member. It must be picklable."""

    @property
    def name(self) -> str: ...
    @property
    def watch(self) -> Watch: ...
    @property
    def tokens(self) -> Rows | np.ndarray: ...
    @property
    def ends(self) -> Ends: ...
    @property
    def mask(self) -> Rows | np.ndarray: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def chat(self) -> ChatCounts | None: ...
    @property
    def tokenizer(self) -> Tokenizer | None: ...
    def verify(self, file: str) -> None: ...
