"""How a weight of a model corresponds to the tensors of a file."""

from collections.abc import Callable
from dataclasses import dataclass

_LAYER = "{layer}"


@dataclass(frozen=True)
class StoredAs:
    """The name and the form that a weight has in a safetensors file.

    `Pretrained.read_weights` and an export's `write_safetensors` both take a function from a
    weight's name to one of these, so one function serves both ways.

    Attributes:
        name: The tensor's name. With `{layer}` in it, the weight is a stack of one tensor for
            each layer, along its first axis.
        transposed: Whether the tensor has its axes in reverse order. PyTorch keeps the matrix of
            a linear layer as [outputs, inputs], and Flax as [inputs, outputs].

    Example:
        >>> jr.StoredAs("model.layers.{layer}.mlp.up_proj.weight", transposed=True)
    """

    name: str
    transposed: bool = False

    @property
    def stacked(self) -> bool:
        return _LAYER in self.name

    def tensors(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The name and the shape of each tensor that a weight of this shape is stored as."""
        own = shape[1:] if self.stacked else shape
        layers = range(shape[0] if self.stacked else 1)
        names = (self.name.replace(_LAYER, str(layer)) for layer in layers)
        return dict.fromkeys(names, own[::-1] if self.transposed else own)


# From a weight's name, such as `blocks/0/qkv/kernel`. A plain name stands for `StoredAs(name)`.
Naming = Callable[[str], str | StoredAs]


def stored_as(naming: Naming, weight: str) -> StoredAs:
    found = naming(weight)
    return StoredAs(found) if isinstance(found, str) else found
