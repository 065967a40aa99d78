"""A residual network for small images `x`, with crop-and-flip augmentation."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxresume.config.value_types import Count, Whole
from jaxresume.data.sources import HostBatch
from jaxresume.errors import Refused
from jaxresume.tasks import classifier
from jaxresume.tasks.data import TaskData
from jaxresume.training.task import Task


class Layer(nnx.Module):
    """A convolution, and BatchNorm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(self.norm(self.conv(x)))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = Layer(inputs, outputs, 3, stride, rngs)
        self.second = Layer(outputs, outputs, 3, 1, rngs)
        same = (inputs, stride) == (outputs, 1)
        self.shortcut = None if same else Layer(inputs, outputs, 1, stride, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = self.second(nnx.relu(self.first(x)))
        return nnx.relu(residual + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(
        self, channels: int, widths: Sequence[int], blocks: int, classes: int, rngs: nnx.Rngs
    ) -> None:
        self.stem = Layer(channels, widths[0], 3, 1, rngs)
        self.blocks = nnx.List[Block]()
        for before, width in itertools.pairwise(widths):
            self.blocks.append(Block(before, width, 2, rngs))
            self.blocks.extend(Block(width, width, 1, rngs) for _ in range(blocks - 1))
        self.head = nnx.Linear(widths[-1], classes, rngs=rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        """From images [batch, height, width] or [batch, height, width, channels] to logits."""
        x = nnx.relu(self.stem(classifier.as_floats(x.reshape(*x.shape[:3], -1))))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2))).astype(jnp.float32)


def make_task(
    data: TaskData,
    widths: tuple[Count, ...] = (16, 32, 64, 96),
    blocks: Count = 1,
    crop: Whole = 2,
    flip: bool = True,
    classes: Count | None = None,
) -> Task:
    shape = data.row_shape("x")
    if len(shape) not in (2, 3):
        raise Refused(f"resnet needs images x of [height, width] or with channels, not {shape}.")
    if not widths:
        raise Refused("task.widths needs the width of the stem, and then one for each stage.")
    if crop >= min(shape[:2]):
        raise Refused(f"task.crop {crop} would shift images of {shape} out of sight. Lower it.")
    channels, count = (*shape, 1)[2], classifier.count_classes(data, classes)
    return Task(
        model=lambda rngs: ResNet(channels, widths, blocks, count, rngs),
        loss=classifier.loss,
        transform=functools.partial(_augment, crop, flip) if crop or flip else None,
    )


def _augment(crop: int, flip: bool, record: HostBatch, generator: np.random.Generator) -> HostBatch:
    """Pad with zeros, crop back to size at random, and mirror half of the time."""
    image, (height, width) = record["x"], record["x"].shape[:2]
    padded = np.zeros((height + 2 * crop, width + 2 * crop, *image.shape[2:]), image.dtype)
    padded[crop : crop + height, crop : crop + width] = image
    top, left, mirror = generator.integers([2 * crop + 1, 2 * crop + 1, 1 + flip]).tolist()
    image = padded[top : top + height, left : left + width]
    return {**record, "x": image[:, ::-1] if mirror else image}
