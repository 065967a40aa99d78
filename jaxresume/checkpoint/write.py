"""Write one checkpoint, holding up the loop for one copy of the state and no more."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxresume import hosts
from jaxresume.checkpoint import (
    digest,
    draft_check,
    host_copy,
    leaves,
    manifest,
    orbax_io,
    snapshot,
)
from jaxresume.checkpoint.digest import Digest, Sums
from jaxresume.checkpoint.draft_check import ReadBack
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.checkpoint.meetings import Meetings
from jaxresume.errors import Error, Refused, SaveFailed
from jaxresume.noticeboard import Unreachable
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

_numbers = itertools.count()


class Write:
    """One save. The loop's thread calls `begin`, and any other thread may then call `wait`.

    `begin` copies the state, so the loop may donate it afterwards. The copy is a snapshot on the
    devices if every host has room for one. Otherwise it goes to the hosts' memory. `prepare` is
    called before any host writes.
    """

    def __init__(self, path: Path, step: int, data: Document, prepare: Callable[[], None]) -> None:
        self._path, self._step, self._data, self._prepare = path, step, data, prepare
        self.spare: Tree = None

    def begin(self, state: Tree, spare: Tree = None, *, may_snapshot: bool = True) -> None:
        """All hosts call this together. `spare` is the last write's."""
        state = jax.tree.map(lambda leaf: leaf if leaves.is_data(leaf) else None, state)
        self._leaves = {name: leaves.describe(name, x) for name, x in leaves.named(state).items()}
        fits = may_snapshot and snapshot.fits(state)
        answers = hosts.gather("whether a snapshot fits", (fits, next(_numbers)))
        self._has_snapshot = all(fits for fits, _ in answers)
        self._meetings = Meetings(answers[0][1])
        state = snapshot.copy(state, spare) if self._has_snapshot else _with_own_extras(state)
        self._snapshot_bytes = snapshot.bytes_on_accelerators(state if self._has_snapshot else None)
        self.spare = snapshot.as_spare(state) if self._has_snapshot else None
        self._state, values = state, self._named(state)
        self._in_pieces = {name for name, x in values.items() if self._is_hashed_on_host(x)}
        self._digested: dict[str, Digest] = {}
        self._digests = {
            name: digest.begin(leaf)
            for name, leaf in values.items()
            if name not in self._in_pieces
            and (digest.needs_collectives(leaf) or self._may_be_donated(leaf))
        }
        if not self._has_snapshot:
            with self._explained():
                self._bring_to_host()
        self._end_turn = orbax_io.take_turn()

    def wait(self) -> None:
        """Until every host's files are written. It launches no collective."""
        try:
            with self._explained():
                self._meetings.together("ready", self._get_ready)
                wait = orbax_io.begin_save(self._path, self._state, self._data)
        finally:
            self._end_turn()
        with self._explained():
            try:  # The copy stays as it is, so this can overlap with the writing.
                self._join(self._meetings.collect("digests", self._own_digests()))
            finally:
                self._state = None
                wait()
        snapshot.note_release(self._snapshot_bytes)

    def checked_manifest(self, run: RunFacts, *, read_back: ReadBack) -> Manifest:
        """On host 0: the manifest to commit, once the files have been opened again."""
        described = Manifest(
            step=self._step,
            leaves=self._leaves,
            digests={name: self._digested[name].text for name in self._leaves},
            not_finite=[name for name in self._leaves if not self._digested[name].finite],
            files=manifest.list_files(self._path),
            run=run,
        )
        draft_check.check(self._path, described, self._data, read_back=read_back)
        return described

    def _named(self, state: Tree) -> dict[str, object]:
        return dict(zip(self._leaves, jax.tree.leaves(state), strict=True))

    def _is_hashed_on_host(self, leaf: object) -> bool:
        """Whether its digest comes from the host's copy, so that no step has to wait for it.

        That copy has only one of a leaf's replicas, and all of them must be compared. And an
        accelerator hashes its snapshot far faster than the host would.
        """
        if not isinstance(leaf, jax.Array) or leaves.is_key(leaf) or not leaf.size:
            return False
        held = leaf.sharding.num_devices * math.prod(leaf.sharding.shard_shape(leaf.shape))
        is_on_one_of_many_hosts = hosts.count() > 1 and leaf.is_fully_addressable
        if held > leaf.size or is_on_one_of_many_hosts:
            return False
        return jax.default_backend() == "cpu" or (not self._has_snapshot and digest.has_fast_host())

    def _may_be_donated(self, leaf: object) -> bool:
        return not self._has_snapshot and isinstance(leaf, jax.Array)

    def _bring_to_host(self) -> None:
        values = self._named(self._state)
        for name in values.keys() - self._in_pieces - self._digests.keys():
            self._digests[name] = digest.begin(values[name])
        self._state = host_copy.to_host(jax.tree.map(leaves.for_saving, self._state))
        if not self._has_snapshot:  # The devices have done these during the copy.
            self._finish_digests([name for name, x in values.items() if isinstance(x, jax.Array)])

    def _get_ready(self) -> None:
        with self._explained():
            self._prepare()
            if self._has_snapshot:
                self._bring_to_host()

    def _finish_digests(self, names: list[str]) -> None:
        self._digested |= {n: self._digests.pop(n)() for n in names if n in self._digests}

    def _own_digests(self) -> list[str | Sums]:
        """For each leaf, the sums over this host's pieces or else the start of its digest."""
        self._finish_digests(list(self._digests))
        on_host = leaves.named(self._state)
        return [
            digest.of_pieces(on_host[name].shape, on_host[name].pieces())
            if name in self._in_pieces
            else self._digested[name].text[:8]
            for name in self._leaves
        ]

    def _join(self, everyone: list[list[str | Sums]]) -> None:
        """On host 0, add up the hosts' sums, and compare their copies of all other leaves."""
        for name, *parts in zip(self._leaves, *everyone, strict=True) if everyone else ():
            sums = [part for part in parts if isinstance(part, list)]
            if name in self._in_pieces and len(sums) == len(parts):
                self._digested[name] = digest.joined(str(self._leaves[name]), sums)
            elif sums or len(set(parts)) > 1 or not self._digested[name].replicas_agree:
                raise Refused(
                    f"The state's leaf {name} is not sharded, yet differs between devices or "
                    "hosts, so no checkpoint can hold it. Average it or shard it."
                )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, Unreachable) and error.__cause__:
                raise error.__cause__ from None  # XLA's own error shows that a host was lost.
            if isinstance(error, Error) or hosts.is_lost_peer(error):
                raise
            raise SaveFailed(
                f"Could not save {draft_check.subject(self._step)}: {orbax_io.cause(error)}. "
                "Earlier checkpoints are untouched. Fix the cause, and run the same command again."
            ) from error


def _with_own_extras(state: Tree) -> Tree:
    """`state` with copies of its NumPy arrays and typed keys, which `to_host` passes over."""
    found, structure = jax.tree.flatten(state)
    extras = [x if isinstance(x, np.ndarray) or leaves.is_key(x) else None for x in found]
    copies = snapshot.copy(extras) if any(x is not None for x in extras) else extras
    mixed = [leaf if copy is None else copy for leaf, copy in zip(found, copies, strict=True)]
    return jax.tree.unflatten(structure, mixed)
