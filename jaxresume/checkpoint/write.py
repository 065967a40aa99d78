"""Write one checkpoint, holding up the loop as briefly as the device's memory allows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxresume.checkpoint import digest, leaves, manifest, orbax_io, snapshot
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.errors import Error, Refused, SaveFailed
from jaxresume.storage.files import Path


class Write:
    """Made on the loop's thread, after which the state may be donated; finished on any other."""

    def __init__(self, path: Path, step: int, state: Tree, data: dict[str, Any]) -> None:
        self._path, self._step = path, step
        self._leaves = {
            name: leaves.describe(name, leaf) for name, leaf in leaves.named(state).items()
        }
        copied = snapshot.fits(state)
        if copied:
            state = snapshot.copy(state)
        self._digests = {name: digest.begin(leaf) for name, leaf in leaves.named(state).items()}
        self._unwritten = (jax.tree.map(leaves.for_saving, state), data)
        self._wait: Callable[[], None] | None = None
        if not copied:
            self._hand_to_orbax()

    def _hand_to_orbax(self) -> Callable[[], None]:
        """Blocks until the arrays are on the host. After that, none of them is needed here."""
        with self._explained():
            self._digested = {name: finish() for name, finish in self._digests.items()}
            for name, value in self._digested.items():
                if not value.replicas_agree:
                    raise Refused(
                        f"The state's leaf {name} is declared replicated, but differs between "
                        "devices, so no checkpoint can hold it. Average it or shard it."
                    )
            self._wait = orbax_io.begin_save(self._path, *self._unwritten)
        del self._digests, self._unwritten
        return self._wait

    def finish(self, run: Callable[[], dict[str, Any]]) -> Manifest:
        """Wait until the files are written, and describe them."""
        wait = self._wait or self._hand_to_orbax()
        with self._explained():
            wait()
        return Manifest(
            step=self._step,
            leaves=self._leaves,
            digests={name: value.text for name, value in self._digested.items()},
            not_finite=[name for name, value in self._digested.items() if not value.finite],
            files=manifest.list_files(self._path),
            run=run(),
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise SaveFailed(
                f"Could not save step {self._step}: {orbax_io.cause(error)}. Earlier checkpoints "
                "are untouched; mend the cause and run the same command again."
            ) from error
