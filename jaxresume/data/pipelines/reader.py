"""A thread that reads a pipeline ahead of the steps."""

import collections
import enum
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from jaxresume.data.pipelines import kinds
from jaxresume.data.pipelines.iterator import FROM_THE_START, StatefulIterator
from jaxresume.data.pipelines.states import Encoded
from jaxresume.errors import Refused
from jaxresume.messages import log

T = TypeVar("T")

_AHEAD = 3  # batches
_CLOSING_SECONDS = 5
# A state that takes longer than this to copy, on average over the first batches, gets a warning.
_SLOW_STATE_SECONDS, _BATCHES_TIMED = 0.02, 20

# By the id of a dataset that holds its own position: the reader that is moving it.
_in_use: dict[int, "Reader[object]"] = {}


class NoBatch(enum.Enum):
    NOT_YET = enum.auto()
    END = enum.auto()


class Reader(Generic[T]):
    """Queues `prepare(batch, state)` for the next batches, followed by the end or an exception.

    Each batch is queued with the state after it, so reading ahead does not affect a checkpoint.
    """

    def __init__(
        self,
        dataset: object,
        saved: Encoded,
        prepare: Callable[[object, Encoded], T],
        read_back: bool = False,
    ) -> None:
        """Start the thread. With `read_back`, it sets `reports_other_state` before it reads."""
        self._read_back, self.reports_other_state = read_back, False
        self._dataset, self._saved, self._prepare = dataset, saved, prepare
        self._coming: collections.deque[T] = collections.deque()
        self._last: NoBatch | BaseException = NoBatch.NOT_YET
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="jaxresume-pipeline", daemon=True)
        self._earlier = _in_use.get(id(dataset))
        if self._earlier and not self._earlier._closed:
            raise Refused(
                f"This {type(dataset).__name__} is being read already, and it holds only one "
                "position. Build a separate pipeline for the evaluation."
            )
        if kinds.keeps_own_state(dataset):
            _in_use[id(dataset)] = self  # type: ignore[assignment]
        self._thread.start()

    def peek(self, index: int, timeout: float | None) -> T | NoBatch | BaseException:
        """Batch `index` of the queue, where 0 is the next. Else a `NoBatch`, or the exception."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._coming) > index or self._last is not NoBatch.NOT_YET, timeout
            )
            return self._coming[index] if len(self._coming) > index else self._last

    def drop(self) -> None:
        """Move on by one batch, if there is one."""
        with self._changed:
            if self._coming:
                self._coming.popleft()
            self._changed.notify_all()

    def close(self) -> None:
        """Stop the thread. If it hangs in a read, give up on it after a few seconds."""
        with self._changed:
            self._closed = True
            self._coming.clear()
            self._changed.notify_all()
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        if self._earlier:
            self._earlier._thread.join()
            self._earlier = None
        iterator = None
        try:
            iterator = StatefulIterator(self._dataset, self._saved)
            self.reports_other_state = self._read_back and iterator.reports_other_state()
            self._read(iterator)
            self._end_with(NoBatch.END)
        except BaseException as error:
            self._end_with(error)
        try:
            if iterator:
                iterator.close()
        except Exception as error:
            log.warning(f"The pipeline could not be closed: {error!r}")
        if _in_use.get(id(self._dataset)) is self:
            del _in_use[id(self._dataset)]

    def _read(self, iterator: StatefulIterator) -> None:
        count, copying = 0, 0.0
        while self._has_room():
            try:
                batch = next(iterator)
            except StopIteration:
                return
            except Exception as error:
                if count == 0 and self._saved is not FROM_THE_START:
                    error.add_note(
                        "This is the pipeline's first batch after it was given its saved state. "
                        "Is it built as it was when the run began?"
                    )
                raise
            began = time.thread_time()
            state = iterator.state()
            count, copying = count + 1, copying + time.thread_time() - began
            if count == _BATCHES_TIMED and copying / count > _SLOW_STATE_SECONDS:
                log.warning(
                    f"The pipeline's state takes {1000 * copying / count:.0f} ms to copy after "
                    "each batch. Keep large buffers in arrays, or save positions in their place."
                )
            prepared = self._prepare(batch, state)
            with self._changed:
                self._coming.append(prepared)
                self._changed.notify_all()

    def _has_room(self) -> bool:
        """Wait until the queue has room. Return False once the reader is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(self._coming) < _AHEAD)
            return not self._closed

    def _end_with(self, last: NoBatch | BaseException) -> None:
        with self._changed:
            self._last = last
            self._changed.notify_all()
