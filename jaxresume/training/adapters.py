"""Which weights of a model can take an adapter, its shape, and its first values."""

import math
import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts

from jaxresume.checkpoint.leaves import Tree
from jaxresume.training import lora
from jaxresume.training.axes import LAYERS, Names

# Flax folds small numbers into the model's key. This large one keeps the adapters' keys distinct.
_ADAPTERS = 2**32 - 1


@dataclass(frozen=True)
class Matrix:
    """A weight, seen as matrices: its axes are those of a stack, then inputs, then outputs."""

    path: PathParts
    shape: tuple[int, ...]
    axes: Names  # empty if they have no names
    first_input: int
    first_output: int

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def is_projection(self) -> bool:
        """Whether it gets an adapter by default: every kernel but a language model's head."""
        # In Linen, a weight with named axes lies in a box, as its `value`.
        is_kernel = self.path[-1] == "kernel" or self.path[-2:] == ("kernel", "value")
        return is_kernel and "lm_head" not in self.path and "vocab" not in self.axes

    def adapter_axes(self) -> dict[str, Names]:
        """The names of the adapter's axes. They follow the weight's, so both are sharded alike."""
        if len(self.axes) != len(self.shape):
            return {}
        stack, (a, b) = self.axes[: self.first_input], lora.adapter_names(self.name)
        inputs, outputs = self.axes[self.first_input], self.axes[self.first_output]
        return {a: (*stack, inputs, None), b: (*stack, None, outputs)}

    def initial_adapter(self, rank: int, key: jax.Array) -> Tree:
        """Initialise as `peft` does: `b` is zero, so training starts from the base model.

        The values depend on the weight's name, and not on which other weights have adapters.
        """
        stack = self.shape[: self.first_input]
        inputs = math.prod(self.shape[self.first_input : self.first_output])
        outputs = math.prod(self.shape[self.first_output :])
        for number in (_ADAPTERS, zlib.crc32(self.name.encode())):
            key = jax.random.fold_in(key, jnp.uint32(number))
        bound = inputs**-0.5
        a = jax.random.uniform(key, (*stack, inputs, rank), jnp.float32, -bound, bound)
        b = jnp.zeros((*stack, rank, outputs), jnp.float32)
        tree: Tree = dict(zip(lora.adapter_names(str(self.path[-1])), (a, b), strict=True))
        for part in reversed(self.path[:-1]):
            tree = {part: tree}
        return tree


def as_matrix(path: PathParts, weight: object, axes: Names, layer: object) -> Matrix | None:
    """The weight as a `Matrix`, or None if it cannot take an adapter. `layer` is its module."""
    if not isinstance(weight, jax.Array | jax.ShapeDtypeStruct) or not weight.size:
        return None
    # A stack of biases has two axes too. A list has no place for an item's adapter.
    is_vector, is_item = path[-1] in ("bias", "scale"), isinstance(path[-1], int)
    if is_vector or is_item or not jnp.issubdtype(weight.dtype, jnp.floating):
        return None
    shape, known = weight.shape, _kernel_axes(layer) if path[-1] == "kernel" else None
    if known and sum(known) <= len(shape):
        return Matrix(path, shape, axes, len(shape) - sum(known), len(shape) - known[1])
    stack = int(axes[:1] == (LAYERS,))
    if len(shape) - stack < 2:
        return None
    # Nothing says which axes are the inputs. The cut that gives the smallest adapter is the right
    # one for the usual kernels, such as [width, heads, size] and [heads, size, width].
    cuts = range(stack + 1, len(shape))
    cut = min(cuts, key=lambda at: math.prod(shape[stack:at]) + math.prod(shape[at:]))
    return Matrix(path, shape, axes, stack, cut)


def _kernel_axes(layer: object) -> tuple[int, int] | None:
    """How many axes of this layer's kernel are inputs and outputs, if the layer says so."""
    if isinstance(layer, nnx.Linear):
        return 1, 1
    if isinstance(layer, nnx.LinearGeneral):
        return len(layer.in_features), len(layer.out_features)
    if isinstance(layer, nnx.Conv):
        return len(layer.kernel_shape) - 1, 1
    return None
