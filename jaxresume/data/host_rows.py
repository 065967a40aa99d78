"""This host's rows of a global batch, such that no batch depends on the number of hosts."""

from collections.abc import Callable

import jax
import numpy as np

from jaxresume.data import pytrees
from jaxresume.data.order import Numbers
from jaxresume.data.pytrees import MASK, Tree
from jaxresume.data.readers import Readers
from jaxresume.errors import Refused

# Reads these rows of the global batch.
ReadRows = Callable[[Numbers], Tree]


class HostRows:
    """Reads this host's `rows` of each global batch of `size` rows."""

    def __init__(self, rows: Numbers, size: int, readers: Readers) -> None:
        self._rows, self._size, self._collates = rows, size, readers.collates
        self._shapes_may_differ = readers.stacks and len(rows) < size
        self._last_outline: dict[str, str] | None = None

    @property
    def to_read(self) -> Numbers:
        """The rows of a full batch that this host reads. A collate function needs them all."""
        return np.arange(self._size) if self._collates else self._rows

    def read(self, read_rows: ReadRows, examples: int) -> tuple[Tree, Numbers]:
        """Return this host's batch, and which rows of the global batch it has.

        The global batch has `examples` real rows, and then padding. A dict gets a mask that marks
        the padding. Any other batch has no place for a mask, so it stays short. Every host gets
        all rows of a short batch, since they may not divide evenly among the hosts.
        """
        batch = read_rows(self.to_read)
        if self._shapes_may_differ:
            self._compare_with_other_hosts(batch, read_rows)
        takes_mask = _takes_mask(batch)
        if not takes_mask and examples < self._size:
            return read_rows(np.arange(examples)), np.arange(examples)
        if self._collates and len(self._rows) < self._size:
            batch = take(batch, self._rows)
        if takes_mask:
            if MASK in batch:
                raise Refused(
                    f"The records have a key {MASK!r}, which marks padding. Rename yours."
                )
            batch[MASK] = self._rows < examples
        return batch, self._rows

    def _compare_with_other_hosts(self, batch: Tree, read_rows: ReadRows) -> None:
        """When this host's shapes change, stack one record from every host to compare them.

        Different shapes then raise the same error as on one host. Otherwise the hosts would hang.
        """
        own = _without_rows(batch)
        if own == self._last_outline:
            return
        firsts = np.arange(0, self._size, len(self._rows))
        if _without_rows(read_rows(np.union1d(firsts, self._rows[:1]))) != own:
            # Stacking widens a type, so only all of a host's records tell which one it has.
            for rows in np.split(np.arange(self._size), firsts[1:]):
                _require_same(own, _without_rows(read_rows(rows)))
        self._last_outline = own


def _takes_mask(batch: Tree) -> bool:
    # JAX sorts a dict's keys, so the mask's key cannot be added to keys that are numbers.
    return isinstance(batch, dict) and (
        pytrees.is_flat(batch) or all(isinstance(key, str) for key in batch)
    )


def _without_rows(batch: Tree) -> dict[str, str]:
    return pytrees.outline(jax.tree.map(lambda leaf: leaf[0, ...], batch))


def _require_same(own: dict[str, str], theirs: dict[str, str]) -> None:
    if name := next((x for x in own if own[x] != theirs.get(x)), None):
        raise Refused(
            f"In this batch's records, {name} is {own[name]} on this host, but {theirs.get(name)} "
            "on another. Give all records the same types, in a transform."
        )


def take(batch: Tree, rows: Numbers) -> Tree:
    """These rows of each leaf that has rows."""
    return jax.tree.map(lambda leaf: leaf[rows] if leaf.ndim else leaf, batch)


def own_part(batch: Tree, rows: Numbers, own: Numbers) -> Tree:
    """Take this host's rows, `own`, from a batch that has the rows `rows`."""
    return batch if rows is own else take(batch, own[own < len(rows)])
