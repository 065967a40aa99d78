"""When a resume begins a `wsd` cooldown, find the learning rate that the cooldown starts from."""

import contextlib

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.reading import read
from jaxresume.config import rate_changes
from jaxresume.config.curve import Curve
from jaxresume.config.schema import Config, CooldownFrom
from jaxresume.config.settings import by_key
from jaxresume.data.cursor import Cursor
from jaxresume.data.stream import Stream
from jaxresume.errors import Refused
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.datasets.stream import StreamDataset
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.resume.plan import last_step_by_limits
from jaxresume.run.resume.restoring import timing_at
from jaxresume.storage.files import Path
from jaxresume.training.task import Task


def with_its_start(config: Config, task: Task) -> Config:
    """Fill in `optimizer.cooldown_from`, from what the run has recorded.

    Attempts and checkpoints record that key, so later resumes and audits get the same rates.
    """
    optimizer = config.optimizer
    if optimizer.schedule != "wsd" or "cooldown_from" in optimizer.model_fields_set:
        return config
    if found := _start(config, task):
        start = CooldownFrom(step=found[0], share=found[1])
        optimizer = optimizer.model_copy(update={"cooldown_from": start})
    return config.model_copy(update={"optimizer": optimizer})


def _start(config: Config, task: Task) -> tuple[int, float] | None:
    """The step at which the cooldown begins, and the rate there as a share of the peak."""
    directory, now = RunDirectory(config.run_dir), by_key(config)
    for step in reversed(directory.checkpoints.steps()):
        with contextlib.suppress(manifest.Damaged):  # The restore reports the damage later.
            path = directory.checkpoints.of(step)
            facts = manifest.read(path).run
            before = facts.conditions.settings
            if not rate_changes.has_a_schedule(before):
                return None
            if not rate_changes.moves_the_cooldown(before, now):
                return Curve.of(before, None).taken_over
            # A recovery or damage may have removed the checkpoint at which the change was made.
            latest = directory.latest()
            if latest and rate_changes.has_the_same_rates(latest.conditions.settings, now):
                return Curve.of(latest.conditions.settings, None).taken_over
            timing = timing_at(directory, step, facts, _last_step(config, task, path, step))
            return rate_changes.taken_over(before, now, timing)
    return None


def _last_step(config: Config, task: Task, checkpoint: Path, step: int) -> int | None:
    """The step at which the run would end if it resumed from this checkpoint."""
    data, limits = config.data, config.train
    if not limits.epochs or isinstance(task.train, PipelineDataset):
        return limits.steps
    read.check(checkpoint, step)
    cursor = Cursor.from_state(read.iterator_state(checkpoint))
    try:
        dataset = StreamDataset(
            Stream(
                task.train,
                batch_size=data.batch_size,
                batch_ramp=data.batch_ramp,
                epochs=limits.epochs,
                tail=data.tail,
            )
        )
        left = dataset.steps_left(dataset.adopt(cursor, step))
    except Refused:  # The data does not fit the run. The launch says so, and gives the cause.
        return limits.steps
    return last_step_by_limits(step, left, limits.steps)
