"""What any one host has noticed becomes known to all of them, at the same step.

After each step every host adds its flags, and its part of the batch's digest, into one small sum
on the devices. That sum is read a step later, when it is ready, so no host waits on the exchange.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume import hosts, peers
from jaxresume.errors import NOTICE

# A 64-bit digest travels as 16-bit pieces, so that their sums over hosts fit 32 bits.
_SHIFTS = (0, 16, 32, 48)
# On a CPU, XLA runs a computation of under 1,000 operations in the caller's thread, which would
# then wait for the other hosts.
_PADDING = (0,) * 1024


class Flags(NamedTuple):
    sigterm: bool = False
    ctrl_c: bool = False
    sighup: bool = False
    sigusr2: bool = False
    sigxcpu: bool = False
    deadline: bool = False
    request: bool = False
    timer: bool = False
    saving: bool = False
    failed: bool = False
    stop_request: bool = False
    finish: bool = False
    notice: bool = False

    @property
    def stop(self) -> str | None:
        reasons = {
            "stop": self.stop_request,
            NOTICE: self.notice,
            "SIGTERM": self.sigterm,
            "Ctrl-C": self.ctrl_c,
            "SIGHUP": self.sighup,
            "SIGUSR2": self.sigusr2,
            "SIGXCPU": self.sigxcpu,
            "max_time": self.deadline,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


class Agreement:
    """`known` is the same on every host at the same point of the loop."""

    def __init__(self) -> None:
        self.known = Flags()
        self._alone = hosts.count() == 1
        self._pending: jax.Array | None = None
        self._latest: jax.Array | None = None
        self._mesh = Mesh(jax.devices(), ("devices",))
        self._by_device = NamedSharding(self._mesh, PartitionSpec("devices"))
        self._own_row = jax.devices().index(jax.local_devices()[0])
        self._flags = functools.cache(lambda flags: self._spread((*flags, *_PADDING)))
        self._no_digest = None if self._alone else self.share(0)
        self._add = jax.jit(_add, out_shardings=NamedSharding(self._mesh, PartitionSpec()))

    def share(self, digest: int) -> int | jax.Array:
        """This host's part of a digest, ready to be added. Any thread may call it."""
        if self._alone:
            return digest
        return self._spread(tuple(digest >> shift & 0xFFFF for shift in _SHIFTS))

    def vote(self, flags: Flags, share: int | jax.Array | None = None) -> int | jax.Array:
        """Send this host's flags without waiting. Returns the batch's digest, for `digest_of`."""
        if self._alone:
            self.known = flags
            return 0 if share is None else share
        peers.count_exchange()
        share = self._no_digest if share is None else share
        self._pending = self._latest = self._add(share, self._flags(flags))
        self._pending.copy_to_host_async()
        return self._pending

    def hear(self) -> None:
        """Wait for the last vote."""
        pending, self._pending = self._pending, None
        if pending is not None:
            self.known = Flags(
                *(np.asarray(pending)[len(_SHIFTS) :][: len(self.known)] > 0).tolist()
            )

    def votes_to_finish(self) -> int:
        """How many hosts set `finish` in the last vote. It waits, and leaves `known` as it is."""
        if self._latest is None:
            return int(self.known.finish)
        return int(np.asarray(self._latest)[len(_SHIFTS) + Flags._fields.index("finish")])

    def _spread(self, values: tuple[int, ...]) -> jax.Array:
        """A row for each device, of which this host fills one."""
        rows = np.zeros((self._mesh.size, len(values)), np.uint32)
        rows[self._own_row] = values
        return jax.make_array_from_callback(rows.shape, self._by_device, rows.__getitem__)


def digest_of(total: int | jax.Array) -> int:
    if isinstance(total, int):
        return total
    return sum(
        piece << shift for piece, shift in zip(np.asarray(total)[:4].tolist(), _SHIFTS, strict=True)
    )


def _add(share: jax.Array, flags: jax.Array) -> jax.Array:
    return jnp.concatenate([share, flags], axis=1).sum(axis=0)
