"""What a launch checks and says once it knows where it starts."""

from collections.abc import Sequence
from dataclasses import asdict

from jaxresume import hosts
from jaxresume.data.records import is_stored_by_column
from jaxresume.data.stream import Pipeline
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import Attempt, Conditions
from jaxresume.run.resume import drift, environment, restoring
from jaxresume.run.resume.restoring import Launch, Start


def computes_records(pipeline: Pipeline) -> bool:
    """Whether code stands between the stored bytes and the batch, and may round otherwise."""
    return pipeline.transform is not None or not is_stored_by_column(pipeline.source)


def check_first_batch(
    digest: str, start: Start, now: Conditions, pipeline: Pipeline, allow_change: Sequence[str]
) -> None:
    """Hold the first batch against the one that the checkpoint saw coming."""
    saved = start.checkpoint
    if saved is None or saved.run["next_batch"] in (None, digest):
        return
    before = Conditions(**saved.run["conditions"])
    since = start.changes[len(saved.run["changes"]) :]
    if before.stream != now.stream or any(change["key"] == drift.TRANSFORM for change in since):
        return
    what = f"The batch of step {saved.step + 1} is not the one that this run had read for it"
    if drift.covers(allow_change, drift.TRANSFORM):
        change = drift.Change(drift.TRANSFORM, saved.run["next_batch"], digest)
        start.changes.append({**asdict(change), "step": saved.step})
    elif computes_records(pipeline) and not environment.same_host_platform(
        before.environment, now.environment
    ):
        log.warning(f"{what}. Another processor or NumPy may be why; the records are the same.")
    else:
        raise Refused(
            f"{what}: a transform or the data has changed, or a transform draws from a generator "
            "other than the one it is given. Change it back, or go on with the new batches by "
            f"adding --allow-change {drift.TRANSFORM} (in Python: allow_change=[...])."
        )


def announce(start: Start, attempt: Attempt, launch: Launch) -> None:
    saved, cursor = start.checkpoint, start.cursor
    devices = "{devices} x {device}".format(**attempt.conditions.environment)
    devices += f" on {hosts.count()} hosts" if hosts.count() > 1 else ""
    if saved is None:
        steps = "no last step" if attempt.last_step is None else f"{attempt.last_step} steps"
        log.info(f"starting a new run: {launch.data['records']} records, {steps}, on {devices}")
        return
    if attempt.last_step == saved.step:
        log.info(f"this run has already finished, at step {saved.step}")
        return
    place = f"epoch {cursor.epoch}, example {cursor.offset} of {launch.data['records']}"
    place = f"example {cursor.offset} of the mixture" if cursor.blend else place
    log.info(f"resuming from step {saved.step}: {place}, on {devices}")
    before = Conditions(**saved.run["conditions"])
    for change in restoring.changes_since(before, launch):
        log.info(f"going on with the consented change {change}")
    if moved := environment.changes(
        before.environment, attempt.conditions.environment, launch.settings
    ):
        listed = "; ".join(map(str, moved))
        log.warning(f"Rounding may differ from here on, though the order will not: {listed}")
    if saved.not_finite:
        log.warning(
            f"Checkpoint {saved.step} holds values that are not finite: {saved.not_finite[0]}"
        )
