"""Each host tells the others what its pipeline has for a step, before any of them takes that step.

Like the vote in `control/agreement.py`, the exchange runs on the devices and is read a step later.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume import hosts, peers

# On a CPU, XLA runs a computation of under 1,000 operations in the caller's thread, which would
# then wait for the other hosts.
_WIDTH_ON_A_CPU = 1024


class Report(NamedTuple):
    """Each field fits 32 bits."""

    ahead: int  # an `Ahead`
    outline_key: int = 0
    padding: int = 0  # rows that the batch's own mask leaves out


class Exchange:
    def __init__(self) -> None:
        devices = jax.devices()
        mesh, owners = Mesh(devices, ("devices",)), [device.process_index for device in devices]
        self._by_device = NamedSharding(mesh, PartitionSpec("devices"))
        self._rows = [owners.index(host) for host in range(hosts.count())]
        width = _WIDTH_ON_A_CPU if devices[0].platform == "cpu" else len(Report._fields)
        self._shape = (len(devices), width)
        self._everywhere = NamedSharding(mesh, PartitionSpec())

    def begin(self, own: Report) -> Callable[[], list[Report]]:
        """Start the exchange. Return a function that waits for all the hosts' reports."""
        if len(self._rows) == 1:
            return lambda: [own]
        peers.count_exchange()
        rows = np.zeros(self._shape, np.uint32)
        rows[self._rows[jax.process_index()], : len(own)] = own
        spread = jax.make_array_from_callback(rows.shape, self._by_device, rows.__getitem__)
        with jax.set_mesh(None):  # The caller's mesh may have the devices in another order.
            gathered = _gather(spread, self._everywhere)
        gathered.copy_to_host_async()
        return lambda: [Report(*row) for row in np.asarray(gathered)[self._rows].tolist()]


@jax.jit(static_argnums=1)
def _gather(rows: jax.Array, everywhere: NamedSharding) -> jax.Array:
    count = len(Report._fields)
    own: jax.Array = rows[:, :count] + rows[:, count:].sum(axis=1, keepdims=True)  # adds zeros
    return jax.lax.with_sharding_constraint(own, everywhere)  # type: ignore[no-any-return]
