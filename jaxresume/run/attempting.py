"""The attempts of one `with Run(...)` block. Each time a recovery goes back, a new one begins."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from types import TracebackType

from jaxresume import hosts, peers
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Error
from jaxresume.run.context import Opening
from jaxresume.run.control.signals import Signals
from jaxresume.run.control.watchdog import Watchdog
from jaxresume.run.datasets.protocol import Dataset
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.inbox import Inbox
from jaxresume.run.loader import Batch
from jaxresume.run.loop import Loop
from jaxresume.run.options import Options
from jaxresume.run.recovery.recoverer import NewAttemptNeeded
from jaxresume.run.resume import factory
from jaxresume.run.resume.opening import open_attempt
from jaxresume.run.writer import RunWriter
from jaxresume.storage.lock import Lock


class Attempts:
    """Begins the first attempt. `loop` and `state` are those of the current one.

    Going back is a resume like any other, so a kill in the middle of it changes nothing.
    """

    def __init__(
        self,
        directory: RunDirectory,
        state: Tree,
        dataset: Dataset,
        options: Options,
        signals: Signals,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._path, self._dataset = directory.path, dataset
        self._options, self._signals = options, signals
        self._lock: Lock | None = None
        self._inbox: Inbox | None = None  # on host 0
        self._between_attempts = False
        self._block_cleanup = cleanup.enter_context(contextlib.ExitStack())
        self._attempt_cleanup = cleanup.enter_context(contextlib.ExitStack())
        self._begin(directory, state)
        cleanup.enter_context(peers.needed(self._abandon))
        cleanup.push(self._close)

    def steps(self, state: Tree) -> Iterator[Batch]:
        """The batches of all attempts. `state` is the one that the `Run` was given."""
        if not self._may_go_back:
            return self.loop.steps()
        return self._steps(state if factory.is_factory(state) else factory.built(lambda: state))

    def _steps(self, like: Tree) -> Iterator[Batch]:
        while True:
            with contextlib.suppress(NewAttemptNeeded):
                yield from self.loop.steps()
                return
            self.loop.end_for_recovery()
            self._between_attempts = True
            self._attempt_cleanup.close()
            self.state.tree = None  # The devices may have no room for two states.
            self._options = replace(self._options, launched=time.time())
            self._begin(RunDirectory(self._path), like)
            self.state.has_gone_back, self._between_attempts = True, False

    def _begin(self, directory: RunDirectory, state: Tree) -> None:
        options, cleanup = self._options, self._attempt_cleanup
        opening = Opening(
            directory, self._dataset, options, cleanup, self._watched, self._take_lock
        )
        context = open_attempt(opening, state)
        self.loop, self.state = Loop(options, context, self._signals), context.state
        self._may_go_back = context.recoverer.may_need_new_attempt
        if isinstance(context.writer, RunWriter):
            if self._inbox:
                context.writer.inbox.take_over(self._inbox)
            self._inbox = context.writer.inbox

    def _take_lock(self) -> Lock:
        if self._lock is None:
            self._lock = Lock(self._path, RunDirectory(self._path).has_ended)
            self._block_cleanup.callback(self._lock.release)
        return self._lock

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        # Only a single host may exit at once on a stop signal. Many hosts must exit together.
        alone = self._signals.nothing_to_save if hosts.count() == 1 else contextlib.nullcontext
        with Watchdog(self._options.hang_timeout, lambda _: None).watching(), alone():
            yield

    def _close(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._between_attempts:
            self.loop.close(kind, error, traceback)

    def _abandon(self, error: Error) -> None:
        with self._block_cleanup:
            if not self._between_attempts:
                self._attempt_cleanup.callback(self.loop.abandon, error)
            self._attempt_cleanup.__exit__(type(error), error, None)
