"""A kept step of a trainer's run, with the attempt and the config that describe its model."""

import contextlib
import re
from collections.abc import Iterator, Sequence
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
        """The attempt's config, with the overrides applied."""
        # An override of one axis replaces the whole mesh: the run's other axes may not fit here.
        new_mesh = ["mesh={}"] if is_given(overrides, "mesh") else []
        return recorded_config.config_of(self.directory, self.attempt, [*new_mesh, *overrides])


def describe(path: Path) -> KeptStep:
    """Describe the checkpoint at `path`. This runs no task code, and does not start JAX."""
    if (run := locate.run_of(path)) is None:
        raise Refused(f"{path} is not inside a run, so its model is not known. {_BY_HAND}")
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
            f"{saved.run.attempt} in {run} is missing or damaged. Choose another step, or load the "
            "weights with jr.restore."
        )
    if not recorded_config.is_of_the_trainer(attempt):
        raise Refused(
            f"{run} was made by a loop of your own, so it has no task to build its model from. "
            f"{_BY_HAND}"
        )
    return KeptStep(path, saved, directory, attempt, past.evaluation if past else None)


def require_allowed(overrides: Sequence[str], allowed: Sequence[str], for_a_bare_word: str) -> None:
    """Refuse any override whose key is not in `allowed`, or under a key in it."""
    for override in overrides:
        if "=" not in override:
            raise Refused(f"Cannot use {override!r}: it is not key=value. {for_a_bare_word}")
        if not is_given([override], *allowed):
            key = ".".join(key_of(override).split(".")[:2])
            if key not in KEYS and key not in SECTIONS:
                raise Refused(f"Unknown key {key}. {suggest(key, allowed)}")
            raise Refused(
                f"Cannot use {override!r}: this command uses the run's own settings. It takes "
                f"key=value only for these keys, and those under them: {', '.join(allowed)}."
            )


@contextlib.contextmanager
def fixed_keys_explained(allowed: Sequence[str]) -> Iterator[None]:
    """If a refusal names a key that this command does not take, add a note that says so."""
    # The trainer's checks run here too, and their advice is written for `train`.
    try:
        yield
    except Refused as error:
        words = set(re.findall(r"\w+(?:\.\w+)*", str(error)))
        words |= {f"data.{word}" for word in words if "_" in word}  # as `Stream` names them
        if fixed := [key for key in _of_data_and_train(words) if not drift.covers(allowed, key)]:
            keys = " and ".join(fixed)
            error.add_note(f"This command cannot change {keys}: it uses the run's own settings.")
        raise


def _of_data_and_train(words: set[str]) -> list[str]:
    return [key for key in KEYS if key in words and key.startswith(("data.", "train."))]


def is_given(overrides: Sequence[str], *keys: str) -> bool:
    """Whether an override sets one of these keys, or a key under one."""
    return any(drift.covers(keys, key_of(override)) for override in overrides)
