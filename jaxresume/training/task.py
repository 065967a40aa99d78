"""What a user brings to the trainer: a model and a loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from flax import nnx

from jaxresume.config.schema import Config
from jaxresume.data.records import Transform
from jaxresume.training.optimizer import OwnOptimizer


@dataclass(frozen=True)
class Loss:
    """A value for each example or token. The trainer masks out padding and takes the mean.

    Attributes:
        values: An array whose first axis is the batch's.
        weights: What each value counts for, such as 0 on padding tokens; by default 1.
        metrics: More arrays to average, in the shape of `values` or with one value an example.

    The trainer raises `Refused` for a mean in place of `values`, and for a metric that has the name
    of one of its own, such as `loss`.

    Example:
        >>> def loss(model, batch, rngs):
        ...     error = model(batch["x"]) - batch["y"]
        ...     return jr.Loss(error**2, metrics={"distance": abs(error)})
    """

    values: jax.Array
    weights: jax.Array | None = None
    metrics: Mapping[str, jax.Array] | None = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """A model and its loss, for the trainer. The function that `task.name` names returns one.

    Attributes:
        model: Builds the model from `nnx.Rngs`. For a Linen module, see `jr.linen`.
        loss: `(model, batch, rngs) -> Loss`. It may change the model's own variables.
        train: The training data, for a config without `data.train`: whatever `Stream` takes, or a
            pipeline of this host's batches, as `Run` takes it. A Grain `MapDataset` counts as
            records unless it was batched to `data.batch_size`. To make it a pipeline in any case,
            call `.to_iter_dataset()`.
        eval: The evaluation data, for a config without `data.eval`. A pipeline must be finite.
        optimizer: An Optax optimizer, or a function from the config's schedule to one.
        transform: `(record, generator) -> record`, for training records only.
        sample: `(model, prompt) -> text`, for `eval.prompt` and `jaxresume sample`.
        eval_transform: Like `transform`, for evaluation records.
        check: `(config) -> None`, called before the run begins. It raises `Refused` if the task
            cannot work with the config. Keys are attributes, such as `config.train.precision`.
        memory_advice: Overrides to suggest when memory runs out, such as `task.width=64`.
        tokens_per_example: For the speed in tokens a second. By default it comes from the batch's
            column `tokens`.
        flops_per_example: The FLOPs of one forward pass, for the MFU. By default, the trainer
            counts the matrix products and convolutions in `loss`.
        collate: `(records) -> batch`, used instead of stacking the records. It can, for example,
            pad each batch to its longest record.
        eval_sets: Named sets, each like `eval`. One in the config's `eval.sets` replaces that of
            the same name.
        perplexity: Whether the loss is each next token's cross-entropy, in nats. Evaluations then
            add `perplexity`, and `bits_per_byte` where the bytes of the column `tokens` are known.

    The trainer raises `Refused` if `model` builds no `nnx.Module`, or `loss` returns no `Loss`.

    Example:
        >>> def make_task(width: int = 128) -> jr.Task:
        ...     return jr.Task(model=lambda rngs: Net(width, rngs), loss=loss)
    """

    model: Callable[[nnx.Rngs], nnx.Module]
    loss: Callable[[Any, Any, nnx.Rngs], Loss]
    train: Any = None
    eval: Any = None
    optimizer: OwnOptimizer | None = None
    transform: Transform | None = None
    sample: Callable[[Any, str], str] | None = None
    eval_transform: Transform | None = None
    check: Callable[[Config], None] | None = None
    memory_advice: Sequence[str] = ()
    tokens_per_example: int | None = None
    flops_per_example: float | None = None
    collate: Callable[[list[Any]], Any] | None = None
    eval_sets: Mapping[str, Any] = field(default_factory=dict)
    perplexity: bool = False


def held_out(task: Task) -> dict[str, Any]:
    """A task's evaluation data by name, in the same order on every host. `eval` is named ""."""
    main = {} if task.eval is None else {"": task.eval}
    return main | {name: task.eval_sets[name] for name in sorted(task.eval_sets)}
