"""Several passes over a pipeline, each of which depends on its epoch's number alone."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxresume.data.pipelines import kinds, states
from jaxresume.data.pipelines.iterator import FROM_THE_START, StatefulIterator
from jaxresume.errors import Refused, whole_number
from jaxresume.messages import log

Make = Callable[[int], Iterable[object]]


class Epochs:
    """A pipeline that reads `make(0)`, then `make(1)`, and so on, and resumes exactly.

    Its state is the epoch and the state of that epoch's pipeline. Nothing else is carried from one
    epoch into the next, so a resume cannot lose it.

    Args:
        make: Builds a new pipeline of batches for an epoch, seeded by the epoch's number. It may
            be called more than once for the same epoch.
        epochs: How many epochs to read. None reads without end.

    Raises:
        Refused: `make` is not a function, or `epochs` is not a positive whole number. During
            reading: an epoch has no batch, or epochs share a loader or a generator.

    ```python
    def one_epoch(epoch):
        generator = torch.Generator().manual_seed(epoch)
        return StatefulDataLoader(data, batch_size=64, shuffle=True, generator=generator)


    run = jr.Run("runs/a", state, jr.Epochs(one_epoch, epochs=10))
    ```
    """

    def __init__(self, make: Make, epochs: int | None = None) -> None:
        if not callable(make):
            raise Refused(
                "jr.Epochs takes a function that builds the pipeline of an epoch, not a "
                f"{type(make).__name__}: jr.Epochs(lambda epoch: ...)."
            )
        self._make = make
        self.epochs = None if epochs is None else whole_number("epochs", epochs)

    def __iter__(self) -> Iterator[object]:
        return _EpochsIterator(self._make, self.epochs)


class _EpochsIterator(Iterator[object]):
    def __init__(self, make: Make, epochs: int | None) -> None:
        self._make, self._epochs, self._epoch = make, epochs, 0
        self._pipeline: object = None
        self._pass: StatefulIterator | None = None  # None until the epoch is begun

    def __next__(self) -> object:
        while self._epochs is None or self._epoch < self._epochs:
            is_new = self._pass is None
            try:
                batch = next(self._pass or self._begin(FROM_THE_START))
            except StopIteration:
                if is_new:
                    raise Refused(
                        f"The pipeline of epoch {self._epoch} gives no batch. Is there less data "
                        "than one batch, or was its iterator used up by the epoch before?"
                    ) from None
                self.close()
                self._epoch += 1
            else:
                return kinds.with_stacked_columns(batch, self._pipeline)
        raise StopIteration

    def _begin(self, saved: states.Encoded) -> StatefulIterator:
        if self._pipeline is None:
            _check(self._make, self._epoch)
        self._pipeline = self._make(self._epoch)
        kinds.require_iterable(self._pipeline)
        self._pass = StatefulIterator(self._pipeline, saved)
        return self._pass

    def get_state(self) -> dict[str, Any]:
        inner = {"pipeline": self._pass.live_state()} if self._pass else {}
        return {"epoch": self._epoch, **inner}

    def set_state(self, state: dict[str, Any]) -> None:
        self.close()
        self._epoch = state["epoch"]
        if "pipeline" in state:
            self._begin(states.encode(state["pipeline"]))

    def close(self) -> None:
        begun, self._pass = self._pass, None
        if begun:
            begun.close()


def _check(make: Make, epoch: int) -> None:
    """Build one epoch's pipeline twice, and refuse a `make` that shares state between calls."""
    first = make(epoch)
    if flaw := kinds.known_flaw(first):
        log.warning(f"This pipeline is known not to resume exactly. {flaw}")
    if (generator := kinds.shuffling_generator(first)) is not None:
        seeded = generator.get_state()
        generator.seed()  # This moves it on, as reading an epoch would.
    second = make(epoch)
    # A Hugging Face dataset starts each pass anew.
    if second is first and kinds.keeps_own_state(first) and not kinds.is_hugging_face(first):
        raise Refused(
            f"The function given to jr.Epochs returns the same {type(first).__name__} each time, "
            "so its state carries over into the next epoch. Build a new one in the function."
        )
    if generator is not None and not kinds.shuffling_generator(second).get_state().equal(seeded):
        raise Refused(
            "The function given to jr.Epochs builds a loader that is not shuffled by the epoch's "
            "number alone, so a resume would change the order of later epochs. In the function, "
            "give the loader generator=torch.Generator().manual_seed(epoch)."
        )
