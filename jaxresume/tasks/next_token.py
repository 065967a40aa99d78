"""The task that `gpt` and `llama` share: predict each next token of the column `tokens`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxresume.config.schema import Config
from jaxresume.data.mixture import members_of
from jaxresume.data.sources import Columns
from jaxresume.data.tokens.tokenizer import BYTES, Tokenizer
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.decoder import Decoder
from jaxresume.tasks.layers.attention import Kernel, require_usable
from jaxresume.tasks.layers.cross_entropy import cross_entropy
from jaxresume.tasks.sampling import Sampler
from jaxresume.training.task import Loss, Task

Batch = dict[str, jax.Array]

_PACKED = ("segments", "positions")


@dataclass(frozen=True)
class Text:
    """What a model must know of its data."""

    length: int  # the inputs in a record
    context: int
    vocab_size: int
    tokenizer: Tokenizer | None


def check_data(data: TaskData, vocab_size: int | None, context: int | None) -> Text:
    """Check the data against `vocab_size` and `context`, or take them from it if they are None."""
    row = data.row_shape("tokens")
    if len(row) != 1 or row[0] < 2:
        raise Refused(
            f"{data.task} needs records of two or more tokens in a row, not of the shape {row}."
        )
    length = row[0] - 1
    if context is not None and context < length:
        raise Refused(
            f"task.context {context} is too short for records of {length} inputs. With init_from, "
            f"that is the model's own limit. Set data.sequence_length to {context} or less."
        )
    tokenizer = data.tokenizer()
    vocab_size = vocab_size or (tokenizer or BYTES).vocab_size
    # Text read as bytes may use fewer than 256 tokens. `data.require` checks the real values.
    if tokenizer and tokenizer is not BYTES and tokenizer.vocab_size > vocab_size:
        raise Refused(
            f"The data's tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, and the "
            f"model only {vocab_size} (task.vocab_size). Raise that key, or prepare the data with "
            "the model's own tokenizer."
        )
    data.require("tokens", range(vocab_size), f"task.vocab_size is {vocab_size}")
    _warn_of_text_beside_ids(data, vocab_size)
    tokenizer = tokenizer or (BYTES if vocab_size == BYTES.vocab_size else None)
    return Text(length, context or length, vocab_size, tokenizer)


def _warn_of_text_beside_ids(data: TaskData, vocab_size: int) -> None:
    """Warn of evaluation text that is read as bytes, if the model trains on other tokens."""
    # Shards and arrays name no tokenizer, so comparing the tokenizers cannot find this.
    if vocab_size <= BYTES.vocab_size or any(map(is_bytes, members_of(data.train))):
        return
    for source in filter(is_bytes, (data.eval, *data.eval_sets.values())):
        warn_of_bytes(source, vocab_size)


def is_bytes(source: object) -> TypeGuard[Columns]:
    """Whether this source's tokens are the bytes of a text."""
    tokenizer = source.tokenizer if isinstance(source, Columns) else None
    return tokenizer is not None and tokenizer.fingerprint == BYTES.fingerprint


def warn_of_bytes(source: Columns, vocab_size: int) -> None:
    log.warning(
        f"The tokens of {source.name} are bytes, and the model has {vocab_size:,} tokens. Unless "
        "it was trained on bytes, the figures for this data mean nothing. Tokenize the text with "
        "`jaxresume prepare --tokenizer`, as the training data was."
    )


def make_task(
    model: Callable[[nnx.Rngs], nnx.Module],
    text: Text,
    *,
    attention: Kernel,
    remat: bool,
    flops_per_example: int,
) -> Task:
    sample = Sampler(text.tokenizer) if text.tokenizer else None

    def check(config: Config) -> None:
        if config.eval.prompt is not None:
            if sample is None:
                raise Refused(
                    "eval.prompt is set, but the data has no tokenizer to turn text into tokens "
                    "and back: token shards and arrays do not name theirs. Leave out eval.prompt, "
                    "or train on a token store from `jaxresume prepare`."
                )
            sample.encode(config.eval.prompt)  # The tokenizer may need an extra that is missing.
        require_usable(attention, config)

    advice = [] if remat else ["task.remat=true"]
    return Task(
        model=model,
        loss=loss,
        sample=sample,
        check=check,
        memory_advice=advice + (["task.attention=auto"] if attention == "xla" else []),
        tokens_per_example=text.length,
        flops_per_example=flops_per_example,
        perplexity=True,
    )


def forward_flops(length: int, matrix_weights: int, attention_width: int) -> int:
    """The operations in the matrix products of one record's forward pass.

    `attention_width` is the width of the queries, summed over all layers.
    Attention counts only the keys that a query may see, which are half of them on average.
    """
    return 2 * length * matrix_weights + 2 * length * length * attention_width


def loss(model: Decoder, batch: Batch, rngs: nnx.Rngs) -> Loss:
    tokens = batch["tokens"].astype(jnp.int32)
    features = model.features(tokens[:, :-1], rngs, **packing(batch))
    values, likeliest = cross_entropy(features, model.output_table(), tokens[:, 1:])
    return Loss(values, target_weights(batch), {"accuracy": likeliest == tokens[:, 1:]})


def packing(batch: Batch) -> Batch:
    """The `segments` and `positions` of the inputs, if the batch has them."""
    return {key: batch[key][:, :-1].astype(jnp.int32) for key in _PACKED if key in batch}


def target_weights(batch: Batch) -> jax.Array | None:
    """Which targets count in the loss, or None if all do.

    Padding, each document's first token, and tokens that `loss_mask` leaves out do not count.
    """
    weights = None
    if "segments" in batch:
        following = batch["segments"][:, 1:]
        weights = (packing(batch)["segments"] == following) & (following != 0)
    if "loss_mask" in batch:
        counted = batch["loss_mask"][:, 1:] != 0
        weights = counted if weights is None else weights & counted
    return weights


def stand_in(config: Config) -> tuple[dict[str, object], str | None]:
    """A dummy record for `plan`, and a note if the size of the vocabulary had to be assumed."""
    columns = ("tokens", *(() if config.data.packing == "windows" else _PACKED))
    row = np.zeros((1, config.data.sequence_length + 1), np.int32)
    note = "The data was not read, so this assumes a vocabulary of 256 tokens. Set task.vocab_size."
    return dict.fromkeys(columns, row), None if getattr(config.task, "vocab_size", None) else note
