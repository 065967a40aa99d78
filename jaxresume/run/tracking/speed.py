"""How fast a run goes: examples and tokens a second, and the share of the devices' peak in use."""

import collections
import re
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxresume.data import pytrees
from jaxresume.messages import log
from jaxresume.run.directory.rows import Speed
from jaxresume.run.placing import Batch

# A number, or a function that finds it from a batch. That is called once for each set of shapes.
Flops = float | Callable[[Batch], float]

_STEPS_IN_A_RATE = 50
_MANY_SHAPES = 20
# The makers' figures for dense 16-bit matrix products, in 10**12 operations a second. The first
# pattern that matches a device's kind holds.
_PEAKS = {
    r"TPU v4$": 275,
    r"TPU v5(e| lite)$": 197,
    r"TPU v5p?$": 459,
    r"TPU v6(e| lite)$": 918,
    r"\bA100\b(?!.*MIG)": 312,
    r"\bH[12]00 NVL$": 835,
    r"\bH100 PCIe$": 756,
    r"\bG?H[12]00\b(?!.*(MIG|NVL|PCIe))": 989,
    r"\bB200$": 2250,
    r"\bL40S$": 362,
    r"\bL4$": 121,
}


def peak_flops(device_kind: str) -> float | None:
    """The operations a second of one device of this kind, if they are known."""
    return next((x * 1e12 for kind, x in _PEAKS.items() if re.search(kind, device_kind)), None)


class _Work(NamedTuple):
    """What is done for some examples. A zero stands for what is not known."""

    tokens: float = 0
    flops: float = 0


class Speedometer:
    """Rates over the last steps of one attempt, with the saves and evaluations between them."""

    def __init__(
        self, mesh: Mesh, tokens: int | None, flops: Flops | None, peak: float | None
    ) -> None:
        """`tokens` and `flops` are those of one example, and `peak` is that of one device."""
        peak = peak or peak_flops(mesh.devices.flat[0].device_kind)
        self._peak = peak and peak * mesh.size
        self._tokens, self._flops = tokens, flops if peak else None
        self._by_shapes: dict[Hashable, _Work] = {}  # for one example
        # For each step under way: its work, and whether the rates start anew with it.
        self._dispatched: collections.deque[tuple[_Work, bool]] = collections.deque()
        self._next_starts_anew = False
        # For each recent step: the monotonic clock when it was finished, and the totals so far.
        self._recent: collections.deque[tuple[float, int, _Work]] = collections.deque(
            maxlen=_STEPS_IN_A_RATE
        )

    def note_batch(self, batch: Batch) -> None:
        """Once for each step, before `after_step`. Batches of the same shapes count alike."""
        # JAX cannot sort the mask's key among keys that are numbers.
        named = {str(key): x for key, x in batch.items()} if type(batch) is dict else batch
        leaves, structure = jax.tree.flatten(named)
        shapes = (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if shapes not in self._by_shapes:
            flops = self._flops(batch) if callable(self._flops) else self._flops
            self._by_shapes[shapes] = _Work(self._tokens or _tokens_in_a_row(named), flops or 0)
            if len(self._by_shapes) == _MANY_SHAPES:
                log.warning(
                    f"The batches have had {_MANY_SHAPES} different shapes since this launch, and "
                    "the step is compiled again for each. Pad them to a few lengths, such as "
                    "powers of two."
                )
        self._dispatched.append((self._by_shapes[shapes], self._next_starts_anew))
        self._next_starts_anew = False

    def start_anew(self) -> None:
        """Restart the rates. Call it before the first batch of a new size, which compiles again."""
        self._by_shapes.clear()  # The old shapes must not count toward the warning about shapes.
        self._next_starts_anew = True

    def after_step(self, examples: int) -> Speed | None:
        """`examples` is the run's total. A step at which the rates start has no speed."""
        now, (each, starts_anew) = time.monotonic(), self._dispatched.popleft()
        if starts_anew:
            self._recent.clear()
        _, examples_before, before = self._recent[-1] if self._recent else (now, examples, _Work())
        new = examples - examples_before
        work = _Work(before.tokens + new * each.tokens, before.flops + new * each.flops)
        self._recent.append((now, examples, work))
        then, examples_then, work_then = self._recent[0]
        if now <= then:
            return None
        flops_per_second = (work.flops - work_then.flops) / (now - then)
        return Speed(
            examples_per_second=(examples - examples_then) / (now - then),
            tokens_per_second=(work.tokens - work_then.tokens) / (now - then) or None,
            mfu=flops_per_second / self._peak if flops_per_second and self._peak else None,
        )


def _tokens_in_a_row(batch: Batch) -> int:
    """The tokens in one example, from the outermost leaf named `tokens`. 0 if there is none."""
    # A row holds the example's inputs and one more token, the last target.
    found = [
        (name.count("/"), leaf.shape[1] - 1)
        for name, leaf in pytrees.named(batch)
        if name.rpartition("/")[2] == "tokens" and leaf.ndim == 2
    ]
    return int(min(found)[1]) if found else 0
