"""What a launch does with a saved run, decided with no file and no device."""

from dataclasses import replace

import pytest

from jaxresume.checkpoint.facts import EarlyStoppingState, RunFacts
from jaxresume.run.directory.rows import Evaluation, Row
from jaxresume.run.resume.drift import Settings
from jaxresume.run.resume.plan import Launch, SavedRun, make_plan

LAUNCH = Launch(Settings({}), {}, {}, evaluates=True)
BEFORE, AFTER = EarlyStoppingState("min", 2.0), EarlyStoppingState("min", 1.0)
SAVED = SavedRun(5, RunFacts(attempt=3, standing=BEFORE), 0, 10, None, 4, False, False)
SCORED = Evaluation({"loss": 1.0}, AFTER)


@pytest.mark.parametrize(
    ("steps", "steps_left", "last_step"),
    [(None, 10, 15), (8, 10, 8), (99, 10, 15), (2, 10, 5), (None, None, None)],
)
def test_the_nearer_limit_ends_the_run_but_never_before_its_checkpoint(
    steps, steps_left, last_step
):
    plan = make_plan(replace(SAVED, steps_left=steps_left), replace(LAUNCH, steps=steps))
    assert (plan.attempt, plan.last_step, plan.moment.last) == (5, last_step, last_step == 5)


@pytest.mark.parametrize(
    ("evaluation", "evaluated", "counting_from"),
    [
        (None, False, BEFORE),
        (SCORED, True, AFTER),
        (replace(SCORED, changed_state=True), False, BEFORE),
    ],
)
def test_an_evaluation_is_owed_if_it_or_its_changes_are_lost(evaluation, evaluated, counting_from):
    plan = make_plan(replace(SAVED, evaluation=evaluation), LAUNCH)
    assert (plan.evaluated, plan.early_stopping) == (evaluated, counting_from)


def test_a_run_that_was_ended_early_stays_ended():
    saved = replace(SAVED, evaluation=replace(SCORED, finished=True))
    assert (make_plan(saved, LAUNCH).last_step, make_plan(saved, LAUNCH).only_restores) == (
        5,
        False,
    )
    saved = replace(saved, last_attempt_finished=True)
    assert make_plan(saved, LAUNCH).only_restores
    assert not make_plan(replace(saved, has_damaged_checkpoints=True), LAUNCH).only_restores


def test_a_row_comes_back_from_its_line():
    row = Row(3, 0, 8, 12, "ab", "cd", None, True, 1.5, {"norm": 2.0}, 0.5, "identical", SCORED)
    assert Row.from_line(row.to_line()) == row
