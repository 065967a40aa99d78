"""Perplexity and bits per byte, from an evaluation's loss.

Nothing here is part of the compiled step, so the loss has the same bits with and without them.
"""

import decimal
import functools
import math
import sys
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxresume.checkpoint.leaves import Tree
from jaxresume.data.pytrees import mask_of
from jaxresume.data.tokens import byte_lengths
from jaxresume.data.tokens.byte_lengths import ByteLengths
from jaxresume.tasks.next_token import Batch, target_weights
from jaxresume.training import evaluation
from jaxresume.training.passes import Sum, Sums
from jaxresume.training.step import State

PERPLEXITY, BITS_PER_BYTE = "perplexity", "bits_per_byte"
# Sums that are added up beside the task's own.
_NATS_PER_BYTE, _COUNTED_SHARE = "loss per byte", "targets per loss weight"


class LanguageMetrics:
    """Adds perplexity and bits per byte to the metrics of one evaluation set.

    `source` is the set. It is None if the task may change the tokens, as a transform can.
    """

    def __init__(self, source: object) -> None:
        self._source = source

    @property
    def names(self) -> list[str]:
        return [PERPLEXITY] if self._lengths is None else [PERPLEXITY, BITS_PER_BYTE]

    def evaluate(
        self, step: Callable[..., Sums], state: State, batches: Iterable[Batch]
    ) -> dict[str, float]:
        """As `evaluation.evaluate`, with these metrics added, unless the task has its own."""
        if self._lengths is not None:
            step = functools.partial(self._with_bytes, step)
        means = evaluation.evaluate(step, state, batches)
        nats, share = means.pop(_NATS_PER_BYTE, math.nan), means.pop(_COUNTED_SHARE, 0.0)
        means.setdefault(PERPLEXITY, perplexity(means.get("loss", math.nan)))
        # If the task's loss counts other targets than `_count`, bits per byte would be wrong.
        if math.isnan(share) or math.isclose(share, 1, rel_tol=1e-6):
            means.setdefault(BITS_PER_BYTE, nats / math.log(2))
        return means

    def _with_bytes(
        self, step: Callable[..., Sums], params: Tree, model_state: Tree, batch: Batch, number: int
    ) -> Sums:
        sums = step(params, model_state, batch, number)
        targets, size = self._count(batch)
        loss = sums["loss"]
        more = {_NATS_PER_BYTE: Sum(loss.total, size), _COUNTED_SHARE: Sum(targets, loss.weight)}
        return sums | more

    @functools.cached_property
    def _lengths(self) -> ByteLengths | None:
        return byte_lengths.of_source(self._source)

    def _count(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        assert self._lengths is not None
        sharding = batch["tokens"].sharding
        assert isinstance(sharding, NamedSharding)
        count = _counter(NamedSharding(sharding.mesh, PartitionSpec()))
        targets, size = count(batch, vars(self._lengths))
        return targets, size


@functools.cache
def _counter(everywhere: NamedSharding) -> jax.stages.Wrapped:
    return jax.jit(_count, out_shardings=everywhere)


def _count(batch: Batch, tables: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """How many targets the loss counts, and how many bytes they stand for."""
    tokens = batch["tokens"].astype(jnp.int32)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    counted = jnp.ones(targets.shape, bool)
    if (weights := target_weights(batch)) is not None:
        counted &= weights
    if (rows := mask_of(batch)) is not None:
        counted &= rows[:, None]
    has_added_space = tables["before_added_space"][inputs] & tables["leading_space"][targets]
    return counted.sum(), jnp.where(counted, tables["lengths"][targets] - has_added_space, 0).sum()


def perplexity(loss: float) -> float:
    if loss > math.log(sys.float_info.max):
        return math.inf
    # The last bit of math.exp depends on the C library, and an audit elsewhere compares it.
    return float(decimal.Context(prec=30).exp(decimal.Decimal(loss)))
