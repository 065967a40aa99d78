"""A decoder writes text, for `eval.prompt` and `jaxresume sample`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxresume.checkpoint.leaves import Tree
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.tasks.decoder import CachingDecoder, Decoder
from jaxresume.tasks.layers.cache import Caches

# (logits [vocabulary], how many tokens were written before) -> the next token
Choose = Callable[[jax.Array, int], jax.Array]

TEMPERATURE = 0.8  # for plain text; a chat gets the likeliest answer
MAX_TOKENS = 256

_SAMPLED_BYTES, _SAMPLED_TOKENS = 400, 60
_COLDEST = 1e-20  # Below this, the logits would overflow float32 when they are divided.
_PROMPT_PIECE = 64
# Attention reads the whole cache, so it begins small. Each doubling costs a compilation.
_FIRST_CAPACITY = 1024


@dataclass(frozen=True)
class Sampler:
    """Continues plain text at random. For a chat store it gives the likeliest answer instead."""

    tokenizer: Tokenizer

    def encode(self, prompt: str, given_as: str = "eval.prompt") -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise Refused(f"{given_as} is not UTF-8 text: {prompt!r}.") from None
        return self.tokenizer.encode_prompt(prompt if self.tokenizer.chat else prompt or "\n")

    def __call__(self, model: Decoder, prompt: str) -> str:
        tokenizer, text = self.tokenizer, self.encode(prompt)
        if tokenizer.chat:
            answer = generate(model, text, MAX_TOKENS, self.chooser(temperature=0))
            stops = tokenizer.stop_tokens
            return tokenizer.decode(itertools.takewhile(lambda token: token not in stops, answer))
        count = _SAMPLED_TOKENS if tokenizer.json else _SAMPLED_BYTES
        return tokenizer.decode([*text, *generate(model, text, count, self.chooser(TEMPERATURE))])

    def chooser(self, temperature: float, seed: int = 0) -> Choose:
        """A function that picks the next token. At temperature 0 it takes the likeliest."""

        def choose(logits: jax.Array, number: int) -> jax.Array:
            logits = logits[: self.tokenizer.vocab_size]  # The model's other rows are padding.
            if temperature < _COLDEST:
                return logits.argmax()
            key = jax.random.fold_in(jax.random.key(seed), number)
            return jax.random.categorical(key, logits / temperature)

        return choose


def generate(model: Decoder, prompt: list[int], count: int, choose: Choose) -> Iterator[int]:
    """The `count` tokens that follow the prompt, each computed when it is asked for."""
    text, size = list(prompt), min(model.context, len(prompt) + count)
    reader = _Cached(model, size) if isinstance(model, CachingDecoder) else _Window(model, size)
    choose = jax.jit(choose)
    for number in range(count):
        text.append(int(choose(reader.next_logits(text), number)))
        yield text[-1]


def _padded(tokens: list[int], size: int) -> np.ndarray:
    return np.pad(np.array(tokens, np.int32), (0, size - len(tokens)))[None]


class _Window:
    """Computes logits without a cache, by reading the last `size` tokens again each time."""

    def __init__(self, model: Decoder, size: int) -> None:
        graph, state = nnx.split(model)

        @jax.jit
        def read(state: Tree, tokens: jax.Array, last: int) -> jax.Array:
            model = nnx.merge(graph, state)
            return model.output_table() @ model.features(tokens)[0, last]

        self._read, self._size = functools.partial(read, state), size

    def next_logits(self, text: list[int]) -> jax.Array:
        recent = text[-self._size :]
        logits: jax.Array = self._read(_padded(recent, self._size), len(recent) - 1)
        return logits


class _Cached:
    """Computes logits with a cache. Up to `size` tokens, it reads each token only once."""

    def __init__(self, model: CachingDecoder, size: int) -> None:
        graph, state = nnx.split(model)

        @functools.partial(jax.jit, donate_argnums=1)
        def read(
            state: Tree, caches: Caches, tokens: jax.Array, start: int, last: int
        ) -> tuple[jax.Array, Caches]:
            model = nnx.merge(graph, state)
            features, caches = model.extend(tokens, caches, jnp.asarray(start))
            return model.output_table() @ features[0, last], caches

        self._read, self._size = functools.partial(read, state), size
        self._window = _Window(model, size) if model.slides else None
        self._caches = model.empty_caches(self._capacity_for(0))
        self._first = self._end = 0  # The cache holds text[first:end].

    def next_logits(self, text: list[int]) -> jax.Array:
        if len(text) - self._first > self._size:
            if self._window:
                return self._window.next_logits(text)
            kept = (self._size + 1) // 2 if self._end else self._size
            self._first = self._end = len(text) - kept
        if (capacity := self._capacity_for(len(text) - self._first)) > self._caches[0].capacity:
            self._caches = [cache.grown(capacity) for cache in self._caches]
        logits: jax.Array
        for start in range(self._end, len(text), _PROMPT_PIECE):
            piece = text[start : start + _PROMPT_PIECE]
            tokens = _padded(piece, 1 if len(piece) == 1 else _PROMPT_PIECE)
            logits, self._caches = self._read(
                self._caches, tokens, start - self._first, len(piece) - 1
            )
        self._end = len(text)
        return logits

    def _capacity_for(self, count: int) -> int:
        room = max(_FIRST_CAPACITY, 1 << (count - 1).bit_length())
        # The padding of a prompt's last piece is stored too, until real tokens overwrite it.
        return min(room, self._size) + _PROMPT_PIECE
