"""The surviving history: one row for each step that led to where the run is now."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from jaxresume import messages
from jaxresume.messages import log
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.journal import Line
from jaxresume.run.directory.rows import Evaluation, Row


@dataclass(frozen=True)
class _Stretch:
    attempt: int
    first: int
    last: int | None


@dataclass(frozen=True)
class PastEvaluation:
    step: int
    attempt: int
    evaluation: Evaluation


class History:
    """The rows that lead up to `step` of `attempt`; by default, to the latest attempt's end."""

    def __init__(
        self, directory: RunDirectory, attempt: int | None = None, step: int | None = None
    ) -> None:
        self._directory, self._step = directory, step
        latest = directory.latest() if attempt is None else None
        self._attempt = latest.number if latest else attempt
        self._stretches: list[_Stretch] = []
        self._older = self._walk_back()

    def rows(self, first: int = 0, last: int | None = None) -> Iterator[Row]:
        return filter(None, map(Row.from_line, self._lines(first, last)))

    def row(self, step: int) -> Row | None:
        return next(self.rows(step, step), None)

    def evaluation(self, step: int) -> Evaluation | None:
        """The evaluation of `step`, even if the step's own row is lost."""
        return Evaluation.from_line(next(self._lines(step, step), {}))

    def evaluations(self, last: int | None = None, first: int = 0) -> list[PastEvaluation]:
        """The evaluations of steps `first` to `last`, in order. Much faster than `rows`."""
        found = {}
        for attempt, lines in self._written(first, last, "eval"):
            for line in lines:
                if evaluation := Evaluation.from_line(line):
                    found[line["step"]] = PastEvaluation(line["step"], attempt, evaluation)
        return list(found.values())

    def latest_evaluation(self, last: int) -> PastEvaluation | None:
        """The last evaluation up to step `last`. Earlier files are read only as needed."""
        first = journal.file_of(last)
        while not (found := self.evaluations(last, first)) and first > 0:
            first, last = max(0, journal.file_of(first - 4 * (last - first + 1))), first - 1
        return found[-1] if found else None

    def _lines(self, first: int, last: int | None) -> Iterator[Line]:
        """Each step's line, with what was added to it later."""
        row: Line = {}
        for line in itertools.chain.from_iterable(x for _, x in self._written(first, last)):
            if line["step"] != row.get("step"):
                if row:
                    yield row
                row = line
            else:
                row.update(line)
        if row:
            yield row

    def _written(
        self, first: int, last: int | None, key: str = ""
    ) -> Iterator[tuple[int, Iterator[Line]]]:
        """Each attempt's number, with its surviving lines."""
        for stretch in reversed(self._back_to(first)):
            ends = [end for end in (last, stretch.last) if end is not None]
            start, end = max(first, stretch.first), min(ends, default=None)
            if end is None or start <= end:
                folder = self._directory.history(stretch.attempt)
                yield stretch.attempt, journal.read(folder, start, end, key)

    def steps(self) -> Iterator[Row]:
        """The rows of all steps, with a warning for those that are known to be missing."""
        # Read before the rows, since a live run moves on. A saved step is always in the history.
        saved = self._directory.last_saved(self._attempt) if self._attempt else 0
        expected = 1
        for row in self.rows():
            if row.step > expected:
                warn_of_missing(self._directory, expected, row.step - 1)
            expected = row.step + 1
            yield row
        warn_of_missing(self._directory, expected, saved if self._step is None else self._step)

    def reach(self) -> dict[int, int | None]:
        """Each attempt's last surviving step, or None if all survive.

        An attempt with no surviving step is left out.
        """
        return {stretch.attempt: stretch.last for stretch in reversed(self._back_to(0))}

    def _back_to(self, step: int) -> list[_Stretch]:
        """The stretches back to `step`, newest first. Earlier attempts are not read."""
        stretches = self._stretches
        while not stretches or stretches[-1].first >= step:
            if (older := next(self._older, None)) is None:
                break
            stretches.append(older)
        return stretches

    def _walk_back(self) -> Iterator[_Stretch]:
        """Follow each attempt back to the checkpoint that it began at. The rest is superseded."""
        number, last = self._attempt, self._step
        unseen = self._directory.numbers()
        successors: dict[tuple[int | None, int], list[int]] = {}
        while number is not None:
            while unseen and unseen[-1] > number:
                if later := self._directory.attempt(unseen.pop()):
                    successors.setdefault((later.origin, later.step), []).append(later.number)
            if last is not None:
                # An attempt that began at this checkpoint may have run that step's evaluation.
                for successor in successors.get((number, last), ()):
                    yield _Stretch(successor, last, last)
            attempt = self._directory.attempt(number)
            if attempt is None:
                # Its whole folder is lost. It most likely began at the last save before it.
                if not (earlier := [other for other in unseen if other < number]):
                    return
                number = earlier[-1]
                saved = self._directory.last_saved(number)
                last = saved if last is None else min(last, saved)
                continue
            yield _Stretch(number, attempt.step + 1, last)
            if attempt.origin is not None and attempt.origin >= number:
                return
            number, last = attempt.origin, attempt.step


def warn_of_missing(directory: RunDirectory, first: int, last: int) -> None:
    if first <= last:
        log.warning(
            f"The history of {directory.path} is damaged: it lacks {messages.steps(first, last)}."
        )
