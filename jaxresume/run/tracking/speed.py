"""How fast a run goes: examples and tokens a second, and the share of the devices' peak in use."""

import collections
import re
import time
from collections.abc import Callable

from jax.sharding import Mesh

from jaxresume.run.directory.rows import Speed
from jaxresume.run.loader import Batch

# A number, or a function that finds it from a batch.
Flops = float | Callable[[Batch], float]

_STEPS_IN_A_RATE = 50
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


class Speedometer:
    """Rates over the last steps of one attempt, with the saves and evaluations between them."""

    def __init__(
        self, mesh: Mesh, tokens: int | None, flops: Flops | None, peak: float | None
    ) -> None:
        """`tokens` and `flops` are those of one example, and `peak` is that of one device."""
        peak = peak or peak_flops(mesh.devices.flat[0].device_kind)
        self._peak = peak and peak * mesh.size
        self._flops = flops if peak else None
        self._given_tokens = self._tokens = tokens
        # For each recent step: the monotonic clock when it was finished, and the examples so far.
        self._recent: collections.deque[tuple[float, int]] = collections.deque(
            maxlen=_STEPS_IN_A_RATE
        )

    def note_batch(self, batch: Batch) -> None:
        """Unless told otherwise, a row of `tokens` holds an example's inputs and one token more."""
        tokens = batch.get("tokens")
        if self._given_tokens is None and tokens is not None and tokens.ndim == 2:
            self._tokens = tokens.shape[1] - 1
        if callable(self._flops):
            self._flops = self._flops(batch)

    def after_step(self, examples: int) -> Speed | None:
        """`examples` is the run's total. An attempt's first step has no speed."""
        now = time.monotonic()
        self._recent.append((now, examples))
        then, examples_then = self._recent[0]
        if now <= then:
            return None
        rate = (examples - examples_then) / (now - then)
        flops = None if callable(self._flops) else self._flops
        return Speed(
            examples_per_second=rate,
            tokens_per_second=rate * self._tokens if self._tokens else None,
            mfu=rate * flops / self._peak if flops and self._peak else None,
        )
