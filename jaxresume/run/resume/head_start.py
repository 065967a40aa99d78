"""While a checkpoint's arrays are being read, read the first batch and compile the step.

Only the reading of the arrays moves to another thread. The rest stays on the loop's thread, which
alone may launch collectives, and which has the caller's JAX settings.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from jax.sharding import NamedSharding

from jaxresume import background, hosts
from jaxresume.checkpoint.leaves import Tree
from jaxresume.data.fingerprint import Watched
from jaxresume.run.datasets.protocol import Dataset, Loader, Place, Share
from jaxresume.run.datasets.stream import StreamDataset
from jaxresume.run.resume.factory import KnownState
from jaxresume.run.resume.plan import Launch, last_step_by_limits
from jaxresume.run.resume.restoring import Start

T = TypeVar("T")

# The reading thread needs the interpreter for a moment, several times for each leaf. By default it
# would wait 5 ms each time for a thread that is tracing. Much shorter turns slow the tracing down.
_SWITCH_SECONDS = 2e-3


class HeadStart:
    """Makes the attempt's loader, early if it can. `given` is the state that the `Run` got."""

    def __init__(
        self, dataset: Dataset, given: Tree, launch: Launch, share: Share, watched: Watched
    ) -> None:
        self._dataset, self._launch, self._share, self._watched = dataset, launch, share, watched
        self._compile_step = given.compile_step if isinstance(given, KnownState) else None
        self._loader: Loader | None = None
        self._begun_for: tuple[NamedSharding, Place] | None = None

    def beside(self, start: Start, read: Callable[[], T]) -> Callable[[], T]:
        """Work ahead while `read` runs, and return a function that gives its result.

        `start.state` has only shapes and shardings yet. All hosts call this together.
        """
        # A pipeline cannot be begun a second time, as it must be if the checkpoint is damaged.
        if not isinstance(self._dataset, StreamDataset):
            return read
        with _on_a_thread(read) as result:
            self._work_ahead(self._dataset, start)
        return result

    def loader(self, sharding: NamedSharding, place: Place) -> Loader:
        """The attempt's loader. It reuses the early loader if that began at the same place."""
        if self._loader is None or self._begun_for != (sharding, place):
            self.close()
            self._loader = self._dataset.for_training(sharding, place, self._share)
            self._begun_for = (sharding, place)
        return self._loader

    def close(self) -> None:
        loader, self._loader = self._loader, None
        if loader:
            loader.close()

    def _work_ahead(self, dataset: StreamDataset, start: Start) -> None:
        cursor = dataset.adopt(start.cursor, start.step)
        last_step = last_step_by_limits(start.step, dataset.steps_left(cursor), self._launch.steps)
        if start.facts.finished or last_step == start.step:
            return
        self.close()
        place = Place(start.step, cursor, start.position, start.facts.next_batch is not None)
        loader = dataset.for_training(start.batch_sharding, place, self._share)
        self._loader, self._begun_for = loader, (start.batch_sharding, place)
        with self._watched():
            batch = hosts.together("read ahead", loader.peek).batch
        if compile_step := self._compile_step:
            hosts.together("compile the step", lambda: compile_step(start.state, batch, last_step))


@contextlib.contextmanager
def _on_a_thread(function: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """`function` has ended when the block has. Its result can be taken once."""
    x64, usual = jax.enable_x64.value, sys.getswitchinterval()
    # A future and its exception refer to each other, which would keep the arrays of a damaged
    # checkpoint on the devices while the next one is read.
    results: list[T] = []
    errors: list[Exception] = []

    def call() -> None:
        try:
            with jax.enable_x64(x64):  # Otherwise 64-bit leaves could be cut to 32 bits.
                results.append(function())
        except Exception as error:
            errors.append(error)

    def result() -> T:
        if errors:
            raise errors.pop()
        return results.pop()

    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    running = background.start("restore", call)
    try:
        yield result
    finally:
        sys.setswitchinterval(usual)
        running.result()
