"""What a user brings to the trainer: a model and a loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from flax import nnx

from jaxresume.data.records import Transform


@dataclass(frozen=True)
class Loss:
    """A value for each example or token. The trainer masks out padding and takes the mean.

    Attributes:
        values: An array whose first axis is the batch's.
        weights: What each value counts for, such as 0 on padding tokens; by default 1.
        metrics: More arrays to average, in the shape of `values` or with one value an example.
    """

    values: jax.Array
    weights: jax.Array | None = None
    metrics: Mapping[str, jax.Array] | None = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """
    Attributes:
        model: Builds the model from `nnx.Rngs`. For a Linen module, see `jr.linen`.
        loss: `(model, batch, rngs) -> Loss`. It may change the model's own variables.
        train: The training data, for a config without `data.train`: whatever `Stream` takes.
        eval: Likewise, for `data.eval`.
        optimizer: An Optax optimizer, or a function from the config's schedule to one.
        transform: `(record, generator) -> record`, for training records only.
        sample: `(model, prompt) -> text`, which `eval.prompt` calls for when the run ends.
        eval_transform: Like `transform`, for evaluation records.
    """

    model: Callable[[nnx.Rngs], Any]
    loss: Callable[[Any, dict[str, jax.Array], nnx.Rngs], Loss]
    train: Any = None
    eval: Any = None
    optimizer: Any = None
    transform: Transform | None = None
    sample: Callable[[Any, str], str] | None = None
    eval_transform: Transform | None = None
