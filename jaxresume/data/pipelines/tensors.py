"""PyTorch tensors in a state. PyTorch is used only if the program imported it."""

import sys

import jax.numpy as jnp
import numpy as np


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_numpy(array: np.ndarray) -> object:
    torch = sys.modules["torch"]
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
