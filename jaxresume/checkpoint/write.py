"""Write one checkpoint, holding up the loop as briefly as the device's memory allows."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from jaxresume import hosts
from jaxresume.checkpoint import digest, draft_check, leaves, manifest, orbax_io, snapshot
from jaxresume.checkpoint.draft_check import ReadBack
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path


class Write:
    """Begun on the loop's thread, after which the state may be donated; finished on any other.

    `prepare` is called before anything is written.
    """

    def __init__(self, path: Path, step: int, data: Document, prepare: Callable[[], None]) -> None:
        self._path, self._step, self._data, self._prepare = path, step, data, prepare
        self._wait: Callable[[], None] | None = None
        self.spare: Tree = None

    def begin(self, state: Tree, spare: Tree = None, *, may_snapshot: bool = True) -> None:
        """All hosts call this together. `spare` is the last write's."""
        state = jax.tree.map(lambda leaf: leaf if leaves.is_data(leaf) else None, state)
        named = leaves.named(state)
        self._leaves = {name: leaves.describe(name, leaf) for name, leaf in named.items()}
        # On many hosts Orbax's save begins with collectives, which only this thread may launch.
        copied = may_snapshot and hosts.count() == 1 and snapshot.fits(state)
        self._state = snapshot.copy(state, spare) if copied else state
        self._snapshot_bytes = snapshot.bytes_on_accelerators(self._state if copied else None)
        self.spare = snapshot.as_spare(self._state) if copied else None
        self._values = dict(zip(named, jax.tree.leaves(self._state), strict=True))
        self._digests = {
            name: digest.begin(leaf)
            for name, leaf in self._values.items()
            if digest.needs_collectives(leaf)
        }
        if not copied:
            self._begin_digests()
            copies = hosts.gather("the digests of the state", self._finish_digests())
            hosts.together("compare the replicas", lambda: self._require_one_value(copies))
            hosts.together("begin the draft", self._prepare)
            self._wait = self._hand_to_orbax()

    def wait(self) -> None:
        """Until every host's files are written."""
        if self._wait:
            with self._explained():
                self._wait()
            return
        self._begin_digests()
        self._prepare()
        wait = self._hand_to_orbax()
        try:  # A snapshot stays as it is, so this can overlap with the writing.
            self._require_one_value([self._finish_digests()])
        finally:
            with self._explained():
                wait()
        snapshot.note_release(self._snapshot_bytes)

    def checked_manifest(self, run: RunFacts, *, read_back: ReadBack) -> Manifest:
        """The manifest to commit, once the files have been opened again. See `draft_check`."""
        described = Manifest(
            step=self._step,
            leaves=self._leaves,
            digests={name: value.text for name, value in self._digested.items()},
            not_finite=[name for name, value in self._digested.items() if not value.finite],
            files=manifest.list_files(self._path),
            run=run,
        )
        draft_check.check(self._path, described, self._data, read_back=read_back)
        return described

    def _begin_digests(self) -> None:
        self._digests = {
            n: self._digests.get(n) or digest.begin(x) for n, x in self._values.items()
        }
        self._values = {}

    def _finish_digests(self) -> list[str]:
        """Returns the start of each digest, which is enough to compare the hosts' copies."""
        self._digested = {name: finish() for name, finish in self._digests.items()}
        self._digests = {}
        return [value.text[:8] for value in self._digested.values()]

    def _hand_to_orbax(self) -> Callable[[], None]:
        """Blocks until the arrays are on the host."""
        state, self._state = jax.tree.map(leaves.for_saving, self._state), None
        with self._explained():
            return orbax_io.begin_save(self._path, state, self._data)

    def _require_one_value(self, copies: list[list[str]]) -> None:
        for (name, value), *texts in zip(self._digested.items(), *copies, strict=True):
            if not value.replicas_agree or len(set(texts)) > 1:
                raise Refused(
                    f"The state's leaf {name} is not sharded, yet differs between devices or "
                    "hosts, so no checkpoint can hold it. Average it or shard it."
                )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if hosts.is_lost_peer(error):
                raise
            raise SaveFailed(
                f"Could not save {draft_check.subject(self._step)}: {orbax_io.cause(error)}. "
                "Earlier checkpoints are untouched; mend the cause and run the same command again."
            ) from error
