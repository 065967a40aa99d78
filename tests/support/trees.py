"""Kinds of pytrees, and a task whose batches are tuples of changing length."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

import jaxresume as jr


class Pair(NamedTuple):
    x: Any
    y: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Example:
    x: Any
    labels: Any
    kind: str = dataclasses.field(default="plain", metadata={"static": True})


class Sentences:
    """Records of 2 to 12 tokens, none of which is 0."""

    def __init__(self, count=22):
        self._count = count

    def __len__(self):
        return self._count

    def __getitem__(self, number):
        return {"tokens": (number + np.arange(2 + number % 11)) % 7 + 1}


def pad_to_longest(records, multiple=1):
    rows = [record["tokens"] for record in records]
    length = -(-max(map(len, rows)) // multiple) * multiple
    return {"tokens": np.stack([np.pad(row, (0, length - len(row))) for row in rows])}


def make_task():
    def collate(records):
        tokens = pad_to_longest(records, 4)["tokens"]
        return tokens[:, :-1], {"next": tokens[:, 1:]}

    def loss(model, batch, rngs):
        inputs, targets = batch
        values = optax.softmax_cross_entropy_with_integer_labels(model(inputs), targets["next"])
        return jr.Loss(values, weights=targets["next"] > 0)

    return jr.Task(
        lambda rngs: nnx.Embed(8, 8, rngs=rngs), loss, Sentences(), Sentences(5), collate=collate
    )
