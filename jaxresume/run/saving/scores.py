"""What each checkpoint scored in its evaluation, as far as the history still says."""

from jaxresume.checkpoint import orbax_io
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import items
from jaxresume.checkpoint.retention import Score
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.scoring import new_score
from jaxresume.run.saving.triggers import Moment, Triggers


def score_of(directory: RunDirectory, history: History, saved: Manifest) -> Score | None:
    """None if that step was not meant to be evaluated."""
    attempt = directory.attempt(saved.run.attempt)
    if evaluation := history.evaluation(saved.step):
        return new_score(attempt, evaluation)
    return Score(None) if _was_due(directory, saved, attempt) else None


def _was_due(directory: RunDirectory, saved: Manifest, attempt: Attempt | None) -> bool:
    facts = saved.run
    if facts.evaluated:
        return True
    if (evaluation := facts.evaluation) is None:
        # An older checkpoint does not say when its attempt evaluated. Only a config still tells.
        if not facts.retention.keep_best:
            return False
        if not (attempt and attempt.config):
            return True
        evaluation = {"on": True, "every_steps": attempt.config["eval"]["every_steps"]}
    try:
        cursor = items.read_object(directory.checkpoints.of(saved.step), orbax_io.DATA_FILE)
        moment = Moment(saved.step, facts.epoch, cursor["epoch"], "last" in facts.reasons)
    except (Damaged, KeyError):
        return True  # Its cursor is damaged, so there is no telling.
    due = Triggers(eval_every_steps=evaluation["every_steps"]).evaluates(moment)
    return evaluation["on"] and due
