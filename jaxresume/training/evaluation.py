"""The weighted mean of the loss and the metrics over every record of a dataset."""

import collections
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import NDArray

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import Config
from jaxresume.run.placing import Batch
from jaxresume.training import randomness
from jaxresume.training.passes import Forward, Sums
from jaxresume.training.reduction import Reduction
from jaxresume.training.step import State
from jaxresume.training.weights import weights_to_use


@dataclass(frozen=True, eq=False)
class EvalStep:
    forward: Forward
    config: Config
    reduce: Reduction

    def __call__(self, params: Tree, model_state: Tree, batch: Batch, number: jax.Array) -> Tree:
        def one(_: Tree, rows: Batch, microbatch: jax.Array) -> tuple[Sums, Tree]:
            key = randomness.for_evaluation(self.config.seed, number, microbatch)
            return self.forward(params, model_state, rows, key, training=False)[0], None

        return self.reduce(one, None, batch)[0]


def evaluate(step: Callable[..., Sums], state: State, batches: Iterable[Batch]) -> dict[str, float]:
    weights = weights_to_use(state)
    results = (step(*weights, batch, np.int32(number)) for number, batch in enumerate(batches))
    # Added on the host in float64, since float32 stops counting at 2**24.
    totals: dict[str, NDArray[np.float64]] = collections.defaultdict(lambda: np.zeros(2))
    for sums in _one_behind(results):
        for name, pair in jax.device_get(sums).items():
            totals[name] += pair
    means = {name: total / weight if weight else np.nan for name, (total, weight) in totals.items()}
    return {name: float(means[name]) for name in sorted(means, key=lambda name: name != "loss")}


def _one_behind(results: Iterable[Sums]) -> Iterator[Sums]:
    """Yield each result after the next one is started, so the device is busy during the fetch."""
    held: list[Sums] = []
    for result in results:
        yield from held
        held = [result]
    yield from held
