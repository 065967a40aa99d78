"""Write one checkpoint, holding up the loop as briefly as the device's memory allows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxresume import hosts
from jaxresume.checkpoint import digest, leaves, manifest, orbax_io, snapshot
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage.files import Path


class Write:
    """Made on the loop's thread, after which the state may be donated; finished on any other."""

    def __init__(
        self, path: Path, step: int, state: Tree, data: dict[str, Any], prepare: Callable[[], None]
    ) -> None:
        """`prepare` is called before anything is written to `path`."""
        self._path, self._step, self._prepare = path, step, prepare
        self._leaves = {name: leaves.describe(name, x) for name, x in leaves.named(state).items()}
        # On many hosts Orbax's save begins with collectives, which only this thread may launch.
        copied = hosts.count() == 1 and snapshot.fits(state)
        if copied:
            state = snapshot.copy(state)
        self._digests = {name: digest.begin(leaf) for name, leaf in leaves.named(state).items()}
        self._unwritten = (jax.tree.map(leaves.for_saving, state), data)
        self._wait = None if copied else self._hand_to_orbax()

    def wait(self) -> None:
        """Until every host's files are written."""
        wait = self._wait or self._hand_to_orbax()
        with self._explained():
            wait()

    def manifest(self, run: dict[str, Any]) -> Manifest:
        return Manifest(
            step=self._step,
            leaves=self._leaves,
            digests={name: value.text for name, value in self._digested.items()},
            not_finite=[name for name, value in self._digested.items() if not value.finite],
            files=manifest.list_files(self._path),
            run=run,
        )

    def _hand_to_orbax(self) -> Callable[[], None]:
        """Blocks until the arrays are on the host. After that, none of them is needed here."""
        self._digested = {name: finish() for name, finish in self._digests.items()}
        copies = hosts.gather([value.text[:8] for value in self._digested.values()])
        hosts.together(lambda: self._require_one_value(copies))
        hosts.together(self._prepare)
        with self._explained():
            wait = orbax_io.begin_save(self._path, *self._unwritten)
        del self._digests, self._unwritten
        return wait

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
                f"Could not save step {self._step}: {orbax_io.cause(error)}. Earlier checkpoints "
                "are untouched; mend the cause and run the same command again."
            ) from error
