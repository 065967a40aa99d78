"""Arguments whose default has changed: a new run gets the new one, and an old run keeps its own."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxresume.checkpoint import manifest
from jaxresume.config import arguments
from jaxresume.config.schema import Config
from jaxresume.config.settings import BEFORE_THE_KEY
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage.documents import Document
from jaxresume.tasks.family import Family


@dataclass(frozen=True)
class Recorded:
    """What the run that a config names has recorded. A new run has recorded nothing."""

    settings: Mapping[str, object] = field(default_factory=dict)
    data: Document | None = None  # the data's fingerprint, if the run has a checkpoint


def look_up(config: Config) -> Recorded:
    """Read the records of the latest attempt, even if it never saved, or else of a checkpoint."""
    directory = RunDirectory(config.run_dir)
    steps, latest = directory.checkpoints.steps(), directory.latest()
    conditions = latest.conditions if latest else None
    if conditions and not steps:
        # Until a run has saved, its directory may be used again for another task.
        is_same_task = conditions.settings.get("task.name") == os.path.basename(config.task.name)
        return Recorded(conditions.settings if is_same_task else {})
    if conditions and conditions.settings:
        return Recorded(conditions.settings, conditions.data)
    for step in reversed(steps):
        with contextlib.suppress(manifest.Damaged):  # The restore reports the damage later.
            saved = manifest.read(directory.checkpoints.of(step)).run.conditions
            return Recorded(saved.settings, (conditions or saved).data)
    return Recorded(data=conditions.data if conditions else None)


def with_defaults(config: Config, family: Family, recorded: Recorded) -> Config:
    """Fill in each of the family's `new_run_defaults` that the config leaves out."""
    given = config.task.model_dump()
    chosen = {key: x for key, x in family.new_run_defaults.items() if key not in given}
    if not chosen:
        return config
    if settings := recorded.settings:
        old = arguments.defaults(family.make_task)
        # A run that recorded no value began before the argument existed.
        kept = {
            key: old[key]
            for key in chosen
            if key in old and settings.get(f"task.{key}", old[key]) == old[key]
        }
        if kept:
            log.info(f"this run keeps {_spelled(kept)}; a new run gets {_spelled(chosen)}")
        chosen |= kept
    return config.model_copy(update={"task": config.task.model_validate(given | chosen)})


def with_earlier_values(config: Config, recorded: Recorded) -> Config:
    """For each key of `BEFORE_THE_KEY` that is not set, a run keeps the value it began with."""
    settings = recorded.settings
    for key, earlier in BEFORE_THE_KEY.items():
        place, name = key.split(".")
        section = getattr(config, place)
        is_given = name in section.model_fields_set
        if settings and settings.get(key, earlier) == earlier and not is_given:
            config = config.model_copy(update={place: section.model_copy(update={name: earlier})})
    return config


def _spelled(values: Mapping[str, object]) -> str:
    return " and ".join(f"task.{key}={value}" for key, value in values.items())
