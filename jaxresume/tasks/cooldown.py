"""A cooldown that begins where a run stands starts at the rate that the run has there."""

import contextlib

from jaxresume.checkpoint import manifest
from jaxresume.config import rate_changes
from jaxresume.config.schema import Config, CooldownFrom
from jaxresume.config.settings import by_key
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.resume.restoring import timing_at


def with_its_start(config: Config) -> Config:
    """Fill in `optimizer.cooldown_from`, from the newest checkpoint.

    Each attempt and each checkpoint records it, so later resumes and audits get the same rates.
    """
    optimizer = config.optimizer
    if optimizer.schedule != "wsd" or "cooldown_from" in optimizer.model_fields_set:
        return config
    directory = RunDirectory(config.run_dir)
    last_step = None if config.train.epochs else config.train.steps
    for step in reversed(directory.checkpoints.steps()):
        with contextlib.suppress(manifest.Damaged):  # Whoever restores it reports that.
            facts = manifest.read(directory.checkpoints.of(step)).run
            before = facts.conditions.settings
            if not rate_changes.has_a_schedule(before):
                break
            timing = timing_at(directory, step, facts, last_step)
            if found := rate_changes.cooldown_from(before, by_key(config), timing):
                optimizer = optimizer.model_copy(update={"cooldown_from": CooldownFrom(**found)})
            break
    return config.model_copy(update={"optimizer": optimizer})
