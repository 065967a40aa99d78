"""A kept step of the trainer, with the attempt and the config that its model goes by."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.checkpoint.reading import locate
from jaxresume.config.load import key_of
from jaxresume.config.schema import KEYS, SECTIONS, Config
from jaxresume.errors import Refused, suggest
from jaxresume.run.checkpoints import reading
from jaxresume.run.directory.attempts import Attempt, InferredAttempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Evaluation
from jaxresume.run.resume import drift
from jaxresume.storage.files import Path
from jaxresume.tools import recorded_config

_BY_HAND = "Load its weights with jr.restore, and use them in your own code."


@dataclass(frozen=True)
class KeptStep:
    path: Path
    saved: Manifest
    directory: RunDirectory
    attempt: Attempt  # the one that evaluated this step, or else the one that made it
    evaluation: Evaluation | None  # in the history

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """A mesh among the overrides is a new one: the run's other axes would not fit here."""
        new_mesh = ["mesh={}"] if is_given(overrides, "mesh") else []
        return recorded_config.config_of(self.directory, self.attempt, [*new_mesh, *overrides])


def describe(path: Path) -> KeptStep:
    """`path` is a checkpoint. This runs none of the task's code, and does not start JAX."""
    if (run := locate.run_of(path)) is None:
        raise Refused(f"{path} lies in no run, so nothing says what its model is. {_BY_HAND}")
    with reading(path):
        saved = manifest.read(path)
    directory = RunDirectory(run)
    past = next(iter(History(directory).evaluations(saved.step, saved.step)), None)
    attempt = directory.attempt(past.attempt) if past else None
    if attempt is None or isinstance(attempt, InferredAttempt):
        attempt = recorded_config.attempt_of(directory, saved)
    if attempt is None or isinstance(attempt, InferredAttempt):
        raise Refused(
            f"The config of step {saved.step} is not known, because the attempt.json of attempt "
            f"{saved.run.attempt} in {run} is missing or damaged. Choose another step. Or load the "
            "weights with jr.restore."
        )
    if not recorded_config.is_of_the_trainer(attempt):
        raise Refused(
            f"{run} was made by a loop of your own, so it has no task that says what its model "
            f"is. {_BY_HAND}"
        )
    return KeptStep(path, saved, directory, attempt, past.evaluation if past else None)


def require_allowed(overrides: Sequence[str], allowed: Sequence[str], for_a_bare_word: str) -> None:
    for override in overrides:
        if "=" not in override:
            raise Refused(f"Cannot use {override!r}: it is not key=value. {for_a_bare_word}")
        if not is_given([override], *allowed):
            key = ".".join(key_of(override).split(".")[:2])
            if key not in KEYS and key not in SECTIONS:
                raise Refused(f"Unknown key {key}. {suggest(key, allowed)}")
            raise Refused(
                f"Cannot use {override!r}: the model has the run's own settings. This command "
                f"takes key=value only for these keys, and those under them: {', '.join(allowed)}."
            )


def is_given(overrides: Sequence[str], *keys: str) -> bool:
    """Whether an override sets one of these keys, or a key under one."""
    return any(drift.covers(keys, key_of(override)) for override in overrides)
