"""What the earlier attempts say of steps that a recovery has made again."""

from collections.abc import Iterator

from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.recoveries import Recovery
from jaxresume.run.resume import environment
from jaxresume.run.resume.drift import Settings


def must_be_equal(
    directory: RunDirectory, recovery: Recovery, now: Attempt, settings: Settings
) -> bool:
    """Whether both passes over the steps were made with the same arithmetic as `now` has."""
    here = now.conditions.environment
    if not environment.repeats(here) or _is_own_step_that_may_vary(now, settings):
        return False
    others = [*_first_pass(directory, recovery), *directory.attempts(since=recovery.attempt + 1)]
    return all(
        not environment.changes(other.conditions.environment, here, settings)
        and environment.same_code(other.conditions.environment, here)
        and len(other.changes) == len(now.changes)
        for other in others
    )


def first_difference(directory: RunDirectory, recovery: Recovery, now: Attempt) -> int | None:
    """The first step whose loss differs between the passes, as far as the history says."""
    steps = ((recovery.checked_from or 0) + 1, recovery.spike.found_at)
    before = {row.step: row for row in History(directory, recovery.attempt).rows(*steps)}
    for row in History(directory, now.number).rows(*steps):
        old = before.get(row.step, row)
        if (row.loss, row.skipped) != (old.loss, old.skipped):
            return row.step
    return None


def _first_pass(directory: RunDirectory, recovery: Recovery) -> Iterator[Attempt]:
    for attempt in directory.lineage(directory.attempt(recovery.attempt)):
        yield attempt
        if attempt.step <= (recovery.checked_from or 0):
            return


def _is_own_step_that_may_vary(attempt: Attempt, settings: Settings) -> bool:
    """On a GPU, the caller's own step repeats only with XLA's flag for that."""
    found = attempt.conditions.environment
    flags = str(found.get("XLA_FLAGS"))
    has_flag = "deterministic_ops" in flags and "deterministic_ops=false" not in flags.lower()
    return settings.deterministic is None and "GPU libraries" in found and not has_flag
