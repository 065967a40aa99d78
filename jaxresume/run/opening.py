"""Open a run: every check first, and only then the first write."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from jax.sharding import NamedSharding

from jaxresume.checkpoint.retention import Retention
from jaxresume.data.cursor import Cursor
from jaxresume.data.digest import as_text
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.sources import Columns
from jaxresume.data.stream import Pipeline
from jaxresume.errors import Refused, suggest
from jaxresume.messages import log
from jaxresume.run import drift, environment, journal, placement, resume
from jaxresume.run.attempts import Attempt, Conditions, RunDirectory
from jaxresume.run.feed import Feed
from jaxresume.run.history import History
from jaxresume.run.ledger import Ledger, Totals
from jaxresume.run.options import Options
from jaxresume.run.replay import Replay
from jaxresume.run.resume import Launch, Start
from jaxresume.run.saver import Keeper, Saver, check_storage
from jaxresume.run.triggers import Moment
from jaxresume.storage import files
from jaxresume.storage.lock import Lock, describe_process


@dataclass(frozen=True)
class Opened:
    """An attempt that has passed its checks, with the parts that the loop drives."""

    attempt: Attempt
    moment: Moment
    cursor: Cursor
    evaluated: bool
    batch_sharding: NamedSharding
    constants: dict[str, Any]  # what each of its checkpoints says of the run
    lock: Lock
    feed: Feed
    ledger: Ledger
    keeper: Keeper
    saver: Saver
    idle: bool  # the run had finished and nothing was owed, so this attempt is not recorded


def open_run(
    directory: RunDirectory,
    state: Any,
    pipeline: Pipeline,
    options: Options,
    cleanup: contextlib.ExitStack,
) -> tuple[Any, Opened]:
    """The state to go on from, and the rest. What has to be closed is left with `cleanup`."""
    # A new run's directory is made only once nothing is left to refuse.
    lock = _lock(directory, cleanup) if _in_use(directory) else None
    launch = _launch(pipeline, options)
    if directory.checkpoints.steps() or directory.has_ever_saved():
        start = resume.from_checkpoint(directory, state, launch)
    else:
        start = resume.afresh(state, launch, options.init_from, options.init_only)
    saved = start.checkpoint.run if start.checkpoint else {}
    step = start.checkpoint.step if start.checkpoint else 0

    history = History(directory, saved.get("attempt"), step)
    row = history.row(step) if step else {}
    finished_by_hand = bool(saved.get("finished") or row.get("finished"))
    last_step = step if finished_by_hand else _last_step(pipeline, options, start.cursor, step)
    moment = Moment(step, saved.get("epoch", 0), start.cursor.epoch, last_step == step)
    conditions = Conditions(
        launch.settings.values,
        launch.stream,
        launch.data,
        environment.describe(start.batch_sharding.mesh),
    )
    # Even the last checkpoint notes the batch that would come next, in case the run is extended.
    feed = Feed(pipeline.without_end(), start.batch_sharding, start.cursor)
    cleanup.callback(feed.close)
    if not moment.last:
        _check_first_batch(feed, start, conditions, pipeline, options.allow_change)

    attempt = Attempt(
        number=max([0, saved.get("attempt", 0), *directory.numbers()]) + 1,
        step=step,
        origin=saved.get("attempt"),
        launched=options.launched,
        started=time.time(),
        process=describe_process(),
        last_step=last_step,
        conditions=conditions,
        changes=start.changes,
        config=launch.settings.config,
    )
    replay = Replay(
        directory,
        attempt,
        launch.settings,
        computes_records=_computes_records(pipeline),
        transform_may_change=drift.covers(options.allow_change, drift.TRANSFORM),
    )
    evaluated = "eval" in row or options.evaluate is None
    idle = moment.last and evaluated and not start.damaged and _ended_finished(directory)

    if lock is None:
        lock = _lock(directory, cleanup)
        if directory.numbers():
            raise Refused(f"Another process has just started the run {directory.path}.")
    if not idle:
        _begin(directory, lock, start, attempt, options.retention)
    _announce(start, attempt, launch)
    keeper = Keeper(directory, options.retention, history)
    writer = journal.Writer(directory.history(attempt.number))
    ledger = Ledger(writer, replay, Totals(**saved.get("totals", {})), options.max_skipped_steps)
    saver = Saver(directory, attempt.number, lock, keeper, step)
    saver.remember(start.state)
    constants = {
        "attempt": attempt.number,
        "conditions": asdict(conditions),
        "changes": start.changes,
        "outline": start.outline,
        "mesh": placement.describe_mesh(start.batch_sharding.mesh),
        "retention": asdict(options.retention),
    }
    return start.state, Opened(
        attempt=attempt,
        moment=moment,
        cursor=start.cursor,
        evaluated=evaluated,
        batch_sharding=start.batch_sharding,
        constants=constants,
        lock=lock,
        feed=feed,
        ledger=ledger,
        keeper=keeper,
        saver=saver,
        idle=idle,
    )


def _in_use(directory: RunDirectory) -> bool:
    return directory.exists() or bool(directory.numbers() or directory.checkpoints.steps())


def _lock(directory: RunDirectory, cleanup: contextlib.ExitStack) -> Lock:
    files.make_folder(directory.path, parents=True)
    lock = Lock(directory.path)
    cleanup.callback(lock.release)
    return lock


def _launch(pipeline: Pipeline, options: Options) -> Launch:
    stream = {
        "seed": pipeline.sampler.seed,
        "data.shuffle": pipeline.sampler.shuffle,
        "data.tail": pipeline.batching.tail,
        drift.BATCH_SIZE: pipeline.batching.batch_size,
    }
    settings = options.settings
    known = [*stream, drift.TRANSFORM, *settings.values, *drift.flatten(settings.config)]
    for name in options.allow_change:
        if not any(drift.covers([name], key) for key in known):
            log.warning(f"allow_change names {name}, which is no setting. {suggest(name, known)}")
    data = fingerprint(pipeline.source)
    return Launch(settings, stream, data, options.allow_change, options.batch_sharding)


def _last_step(pipeline: Pipeline, options: Options, cursor: Cursor, step: int) -> int | None:
    left = pipeline.batching.steps_left(cursor)
    limits = [options.steps, None if left is None else step + left]
    return min((max(step, limit) for limit in limits if limit is not None), default=None)


def _computes_records(pipeline: Pipeline) -> bool:
    """Whether code stands between the stored bytes and the batch, and may round otherwise."""
    return pipeline.transform is not None or not isinstance(pipeline.source, Columns)


def _check_first_batch(
    feed: Feed, start: Start, now: Conditions, pipeline: Pipeline, allow_change: Sequence[str]
) -> None:
    """Read the first batch, and hold it against the one that the checkpoint saw coming."""
    first, saved = feed.peek(), start.checkpoint
    if first is None or saved is None or saved.run["next_batch"] in (None, as_text(first.digest)):
        return
    before = Conditions(**saved.run["conditions"])
    since = start.changes[len(saved.run["changes"]) :]
    if before.stream != now.stream or any(change["key"] == drift.TRANSFORM for change in since):
        return
    what = f"The batch of step {saved.step + 1} is not the one that this run had read for it"
    if drift.covers(allow_change, drift.TRANSFORM):
        change = drift.Change(drift.TRANSFORM, saved.run["next_batch"], as_text(first.digest))
        start.changes.append({**asdict(change), "step": saved.step})
    elif _computes_records(pipeline) and not environment.same_host_platform(
        before.environment, now.environment
    ):
        log.warning(f"{what}. Another processor or NumPy may be why; the records are the same.")
    else:
        raise Refused(
            f"{what}: a transform or the data has changed, or a transform draws from a generator "
            "other than the one it is given. Change it back, or go on with the new batches by "
            f"adding --allow-change {drift.TRANSFORM} (in Python: allow_change=[...])."
        )


def _ended_finished(directory: RunDirectory) -> bool:
    latest = directory.latest()
    return bool(latest and (directory.ending(latest.number) or {}).get("outcome") == "finished")


def _begin(
    directory: RunDirectory, lock: Lock, start: Start, attempt: Attempt, retention: Retention
) -> None:
    lock.sign()
    directory.create()
    directory.checkpoints.clear_leftovers()
    check_storage(directory, start.state, retention)
    for step, what in start.damaged.items():
        place = directory.checkpoints.set_aside(step, directory.damaged)
        log.warning(f"Checkpoint {step} is damaged: {what}. It is set aside as {place}.")
    directory.begin(attempt)


def _announce(start: Start, attempt: Attempt, launch: Launch) -> None:
    saved, cursor = start.checkpoint, start.cursor
    devices = attempt.conditions.environment["devices"]
    if saved is None:
        steps = "no last step" if attempt.last_step is None else f"{attempt.last_step} steps"
        log.info(f"starting a new run: {launch.data['records']} records, {steps}, on {devices}")
        return
    if attempt.last_step == saved.step:
        log.info(f"this run has already finished, at step {saved.step}")
        return
    log.info(
        f"resuming from step {saved.step}: epoch {cursor.epoch}, "
        f"example {cursor.offset} of {launch.data['records']}, on {devices}"
    )
    before = Conditions(**saved.run["conditions"])
    for change in resume.changes_since(before, launch):
        log.info(f"going on with the consented change {change}")
    if moved := drift.changes(before.environment, attempt.conditions.environment):
        listed = "; ".join(map(str, moved))
        log.warning(f"Rounding may differ from here on, though the order will not: {listed}")
    if saved.not_finite:
        log.warning(
            f"Checkpoint {saved.step} holds values that are not finite: {saved.not_finite[0]}"
        )
