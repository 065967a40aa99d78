"""One pass over a pipeline, with one interface for the various ways to get and set its state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import grain

from jaxresume.data.pipelines import kinds, states, workers
from jaxresume.data.pipelines.states import Encoded
from jaxresume.errors import Error, Refused

# Grain's default reads 500 elements ahead, which suits records and not whole batches.
_READ_OPTIONS = grain.ReadOptions(num_threads=16, prefetch_buffer_size=16)

FROM_THE_START = object()  # None may be a state.


class StatefulIterator:
    """Iterates a pipeline, and copies its state on request. One thread must make all the calls.

    `close` puts a dataset that holds its own position back where it was, so that the next
    evaluation, or the next run in this process, gets the same batches.
    """

    def __init__(self, dataset: Any, saved: Encoded = FROM_THE_START) -> None:
        self._dataset = dataset
        self._put_back: Callable[[], object] | None = None
        self._start: Encoded = FROM_THE_START
        self._saved, self._has_given_state = saved, False
        workers.protect(dataset)
        if kinds.is_hugging_face(dataset):  # It would start every later pass from a loaded state.
            pending = dataset._starting_state_dict
            self._put_back = lambda: dataset.load_state_dict(pending)
        elif kinds.is_from(dataset, "torch.utils.data", "DataLoader"):
            if not kinds.keeps_own_state(dataset):
                raise kinds.no_state(dataset)
            self._put_back = lambda: dataset.load_state_dict({})  # This lets its workers go.
        self._open(saved)
        can_rewind = kinds.keeps_own_state(dataset) and not kinds.is_hugging_face(dataset)
        if can_rewind and saved is FROM_THE_START:
            self._start = states.encode(self._get_state())

    def _open(self, saved: Encoded) -> None:
        dataset = self._dataset
        if methods := _state_methods(dataset, "state_dict", "load_state_dict"):
            self._get_state, self._set_state = methods
            self._restore(saved)
            # torchdata looks at a loaded state only here.
            with contextlib.nullcontext() if saved is FROM_THE_START else _refusing_the_state():
                self._iterator: Iterator[object] | None = iter(dataset)
            return
        is_map = isinstance(dataset, grain.MapDataset)
        self._iterator = iter(dataset.to_iter_dataset(_READ_OPTIONS) if is_map else dataset)
        methods = (
            _state_methods(self._iterator, "get_state", "set_state")
            or _state_methods(self._iterator, "state_dict", "load_state_dict")
            or _state_methods(dataset, "get_state", "set_state")
        )
        if methods is None:
            raise kinds.no_state(dataset)
        self._get_state, self._set_state = methods
        self._restore(saved)

    def _restore(self, saved: Encoded) -> None:
        if saved is not FROM_THE_START:
            with _refusing_the_state():
                self._set_state(states.decode(saved))

    def __next__(self) -> object:
        assert self._iterator is not None
        return next(self._iterator)

    def live_state(self) -> object:
        """The state after a batch, as the pipeline gives it."""
        is_first, self._has_given_state = not self._has_given_state, True
        if is_first and self._saved is not FROM_THE_START:
            with _refusing_the_state():  # Grain finds out only now that it has more workers.
                return self._get_state()
        state = self._get_state()
        if is_first and state is None:
            self._start = FROM_THE_START  # There is no state to go back to.
            raise Refused(
                "The pipeline's state is None after its first batch, so no run could resume it. "
                "Does its get_state() or state_dict() lack a `return`?"
            )
        return state

    def reports_other_state(self) -> bool:
        """Whether a user's class reports a state other than the saved one. Ask before reading."""
        library = type(self._dataset).__module__.partition(".")[0]
        if library in ("grain", "datasets", "torchdata", "jaxresume"):
            return False  # Some of them apply a state only when they are read.
        return bool(states.as_json(states.encode(self._get_state())) != self._saved)

    def state(self) -> Encoded:
        state = states.encode(self.live_state())
        # A dataset that rewinds itself may have reported a state left from an earlier pass.
        # That was not its starting state, so `close` must not go back to it.
        if state == self._start:
            self._start = FROM_THE_START
        return state

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        # A dataset that is its own iterator is the caller's to close.
        if iterator is not self._dataset and (close := getattr(iterator, "close", None)):
            close()
        if self._put_back:
            self._put_back()
        if self._start is not FROM_THE_START:
            self._set_state(states.decode(self._start))


def _state_methods(
    holder: object, get: str, put: str
) -> tuple[Callable[[], object], Callable[[object], object]] | None:
    has_both = hasattr(holder, get) and hasattr(holder, put)
    return (getattr(holder, get), getattr(holder, put)) if has_both else None


@contextlib.contextmanager
def _refusing_the_state() -> Iterator[None]:
    try:
        yield
    except (Error, OSError):
        raise
    except Exception as error:
        raise Refused(
            f"The pipeline could not load its state from the checkpoint: {error!r}. Build it as "
            "it was when the run began, with the same number of workers. Or start a new run "
            "from these weights, with init_from."
        ) from error
