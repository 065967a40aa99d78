"""The weights that a schedule-free optimizer means for evaluation, from a stored state.

Such an optimizer trains on a blend of its sequence `z` and of that sequence's average. The blend is
what a state holds as `params`. The average is the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.entries import Array
from jaxresume.errors import Refused

_PARAMS = "params/"
_FIELDS = ("b1", "weight_sum", "step_count", "max_lr")  # of Optax's ScheduleFreeState


@dataclass(frozen=True)
class Blend:
    """The names of the leaves from which one parameter's average follows."""

    parameter: str
    z: str
    b1: str

    def average(self, contents: Contents) -> Iterator[Array]:
        """In the arithmetic of `optax.contrib.schedule_free_eval_params`."""
        (b1,) = contents.pieces(self.b1)
        if b1 == 0:
            raise Refused(
                f"{self.b1} is 0, so the averaged weights cannot be worked out. Export the whole "
                "state to get params as stored."
            )
        for y, z in zip(contents.pieces(self.parameter), contents.pieces(self.z), strict=True):
            # XLA may round a division otherwise than NumPy, but it would cut 64 bits to 32.
            place = np.asarray if y.dtype.itemsize > 4 else jnp.asarray
            yield np.asarray((place(y) - (1.0 - place(b1)) * place(z)) / place(b1), y.dtype)


def blends(contents: Contents, names: list[str]) -> dict[str, Blend]:
    """The blends among `names`. Empty if `names` includes the optimizer's state."""
    arrays = contents.layout.arrays
    candidates = (name.removesuffix("b1") for name in arrays if name.endswith("/b1"))
    found = {}
    for state in (x for x in candidates if all(x + field in arrays for field in _FIELDS)):
        if any(name.startswith(state) for name in names):
            return {}
        for name in names:
            if name.startswith(_PARAMS) and (z := f"{state}z/{name[len(_PARAMS) :]}") in arrays:
                found[name] = Blend(name, z, f"{state}b1")
    return found
