"""The time to write text against its length: with the cache, without it, and in `transformers`.

The models have random weights, in float32. Compiling is left out: it is the time until the second
token, which is not counted for any contender.
"""

import functools
import sys
import time
from collections.abc import Iterable

import jax
import measure
import torch
import transformers
from flax import nnx

from jaxresume.tasks import gpt, llama_model, sampling

VOCABULARY, CONTEXT, LAYERS, HEADS, WIDTH, HIDDEN = 4096, 1024, 4, 4, 256, 704
PROMPT = list(range(16))
LENGTHS = (64, 256, 960)
LONGEST_WITHOUT_A_CACHE = 256


class WithoutCache(nnx.Module):
    """The same model, for which `generate` reads the whole text for each token."""

    def __init__(self, model: nnx.Module) -> None:
        self.model, self.context = model, model.context

    def features(self, tokens: jax.Array) -> jax.Array:
        return self.model.features(tokens)

    def output_table(self) -> jax.Array:
        return self.model.output_table()


class Clock:
    """A streamer of `transformers`, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def models(kind: str) -> tuple[nnx.Module, transformers.PreTrainedModel]:
    sizes = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": WIDTH}
    sizes |= {"max_position_embeddings": CONTEXT}
    if kind == "gpt":
        ours = gpt.GPT(gpt.Shape(VOCABULARY, CONTEXT, LAYERS, HEADS, WIDTH, 0.0), nnx.Rngs(0))
        config = transformers.GPT2Config(**sizes)
    else:
        shape = llama_model.Shape(
            VOCABULARY, CONTEXT, LAYERS, HEADS, HEADS, WIDTH // HEADS, WIDTH, HIDDEN
        )
        ours = llama_model.Llama(shape, nnx.Rngs(0))
        config = transformers.LlamaConfig(**sizes, intermediate_size=HIDDEN)
    return ours, transformers.AutoModelForCausalLM.from_config(config).eval()


def from_the_second(times: Iterable[float]) -> float:
    _, second, *_, last = times
    return last - second


def ours(model: nnx.Module, count: int) -> float:
    tokens = sampling.generate(model, PROMPT, count + 2, lambda logits, _: logits.argmax())
    return from_the_second(time.perf_counter() for _ in tokens)


def theirs(model: transformers.PreTrainedModel, count: int) -> float:
    clock = Clock()
    model.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=count + 2, streamer=clock
    )
    return from_the_second(clock.times[1:])


def main(rounds: int = 3) -> None:
    for kind in ("gpt", "llama"):
        model, reference = models(kind)
        for count in LENGTHS:
            contenders = {
                "jaxresume": functools.partial(ours, model, count),
                "transformers": functools.partial(theirs, reference, count),
            }
            if count <= LONGEST_WITHOUT_A_CACHE:
                contenders["without a cache"] = functools.partial(ours, WithoutCache(model), count)
            seconds = measure.in_turns(contenders, rounds)
            each = {name: [1000 * x / count for x in times] for name, times in seconds.items()}
            measure.report(f"{kind}, writing {count} tokens", "ms a token", each)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
