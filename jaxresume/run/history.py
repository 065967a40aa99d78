"""The surviving history: one row for each step that led to where the run is now."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxresume.run import journal
from jaxresume.run.attempts import RunDirectory
from jaxresume.run.journal import Line


@dataclass(frozen=True)
class _Stretch:
    attempt: int
    first: int
    last: int | None


class History:
    """The rows that lead up to `step` of `attempt`; by default, to the latest attempt's end."""

    def __init__(
        self, directory: RunDirectory, attempt: int | None = None, step: int | None = None
    ) -> None:
        self._directory, self._step = directory, step
        latest = directory.latest() if attempt is None else None
        self._attempt = latest.number if latest else attempt

    def rows(self, first: int = 0, last: int | None = None) -> Iterator[Line]:
        """Each step's row, with what was added to it later, such as its evaluation."""
        row: Line = {}
        for stretch in reversed(list(self._stretches(first))):
            ends = [end for end in (last, stretch.last) if end is not None]
            folder = self._directory.history(stretch.attempt)
            for line in journal.read(folder, max(first, stretch.first), min(ends, default=None)):
                if line["step"] != row.get("step"):
                    if row:
                        yield row
                    row = line
                else:
                    row.update(line)
        if row:
            yield row

    def row(self, step: int) -> Line:
        return next(self.rows(step, step), {})

    def reach(self) -> dict[int, int | None]:
        """Each attempt's last step that survives; None for all. One left out has none."""
        return {stretch.attempt: stretch.last for stretch in reversed(list(self._stretches(0)))}

    def _stretches(self, back_to: int) -> Iterator[_Stretch]:
        """Newest first, from checkpoint to checkpoint. What lies off that path is superseded."""
        number, last = self._attempt, self._step
        while number is not None and (last is None or last >= back_to):
            if last is not None:
                # An attempt that began at this checkpoint may have run the evaluation it was owed.
                for heir in reversed(self._directory.attempts(since=number + 1)):
                    if (heir.origin, heir.step) == (number, last):
                        yield _Stretch(heir.number, last, last)
            attempt = self._directory.attempt(number)
            if attempt is None:
                return
            yield _Stretch(number, attempt.step + 1, last)
            if attempt.origin is not None and attempt.origin >= number:
                return
            number, last = attempt.origin, attempt.step
