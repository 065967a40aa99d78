"""Open a run: every check first, and only then the first write."""

import contextlib
import os
import time
from dataclasses import asdict, dataclass
from typing import Any

from jax.sharding import NamedSharding

from jaxresume import hosts, library_logs
from jaxresume.checkpoint import leaves
from jaxresume.data import formats
from jaxresume.data.cursor import Cursor
from jaxresume.data.digest import as_text
from jaxresume.data.fingerprint import Watched, fingerprint
from jaxresume.data.stream import Pipeline
from jaxresume.errors import Refused, suggest
from jaxresume.messages import log
from jaxresume.run.control.agreement import Agreement
from jaxresume.run.directory.attempts import Attempt, Conditions, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.journal import Line
from jaxresume.run.evaluation import EarlyStoppingState
from jaxresume.run.loader import DeviceLoader
from jaxresume.run.options import Options
from jaxresume.run.recorder import HistoryWriter, StepRecorder, Totals
from jaxresume.run.resume import announcements, compiled, drift, environment, placement, restoring
from jaxresume.run.resume.replay import Replay
from jaxresume.run.resume.restoring import Launch, Start
from jaxresume.run.saving.saver import Saver
from jaxresume.run.saving.triggers import Moment
from jaxresume.run.state import StateGuard
from jaxresume.run.tracking.reporter import Tracking
from jaxresume.run.writer import RunWriter
from jaxresume.storage import files, paths
from jaxresume.storage.lock import Lock, describe_process

# How long a network file system may take to show another host's new file.
_SHARING_SECONDS = 10


@dataclass(frozen=True)
class AttemptContext:
    """An attempt that has passed its checks, with the parts that the loop drives."""

    state: StateGuard
    moment: Moment
    last_step: int | None
    evaluated: bool
    standing: EarlyStoppingState
    batch_sharding: NamedSharding
    constants: dict[str, Any]  # what each of its checkpoints says of the run
    agreement: Agreement
    feed: DeviceLoader
    ledger: StepRecorder
    saver: Saver
    owner: RunWriter | None
    tracking: Tracking


def open_run(
    directory: RunDirectory,
    state: Any,
    pipeline: Pipeline,
    options: Options,
    cleanup: contextlib.ExitStack,
    watched: Watched,
) -> AttemptContext:
    """What has to be closed is left with `cleanup`. Reads of the data happen inside `watched`."""
    cleanup.enter_context(compiled.checked_cache())
    cleanup.enter_context(library_logs.quiet_orbax())
    compiled.use_one_cache_or_none()
    hosts.together("check the path", lambda: paths.require_fit_for_checkpoints(directory.path))
    # A new run's directory is made only once nothing is left to refuse.
    lock = hosts.together(
        "lock the run", lambda: _lock(directory, cleanup) if _is_ours(directory) else None
    )
    launch, steps = hosts.together(
        "look at the data and the run",
        lambda: (_launch(pipeline, options, watched), directory.checkpoints.steps()),
    )
    hosts.require_same("the launch", _what_hosts_share(directory, steps, pipeline, launch, options))
    sources = (pipeline.source, launch.settings.evaluation_source)
    if hosts.on_first(
        "whether the run has saved", lambda: bool(steps) or directory.has_ever_saved()
    ):
        for source in sources:
            formats.warn_of_unknown_format(source)
        start = restoring.from_checkpoint(directory, steps, state, launch)
    else:
        hosts.together(
            "check the data's format", lambda: [*map(formats.require_known_format, sources)]
        )
        start = restoring.afresh(state, launch, options.init_from, options.init_only)
    hosts.require_same("the state's outline", start.outline)
    start.cursor = pipeline.adopt(start.cursor)

    saved, step = start.saved, start.step
    history = History(directory, saved.get("attempt"), step)
    row, number, was_finished = hosts.on_first(
        "look back", lambda: _look_back(directory, history, start)
    )
    by_hand = saved.get("finished") or row.get("finished")
    last_step = step if by_hand else _last_step(pipeline, options, start.cursor, step)
    # An evaluation that changed the state is owed again by a checkpoint from before it.
    lost_changes = row.get("eval_changed_state") and not saved.get("evaluated")
    done = saved.get("evaluated") or ("eval" in row and not lost_changes)
    evaluated = bool(done) or options.evaluate is None
    surroundings = environment.describe(start.batch_sharding.mesh, launch.settings)
    conditions = Conditions(launch.settings.values, launch.stream, launch.data, surroundings)

    # Even the last checkpoint notes the batch that would come next, in case the run is extended.
    agreement = Agreement()
    feed = DeviceLoader(pipeline.without_end(), start.batch_sharding, start.cursor, agreement.share)
    cleanup.callback(feed.close)
    if last_step != step:
        with watched():
            digest = as_text(
                sum(
                    hosts.gather(
                        "the first batch",
                        hosts.together("read the first batch", lambda: feed.peek().digest),
                    )
                )
            )
        announcements.check_first_batch(digest, start, conditions, pipeline, options.allow_change)

    attempt = Attempt(
        number=number,
        step=step,
        origin=saved.get("attempt"),
        launched=options.launched,
        started=time.time(),
        process=describe_process(),
        last_step=last_step,
        conditions=conditions,
        changes=start.changes,
        config=launch.settings.config,
        cursor=start.cursor.to_state(),
    )
    # A finished run that is owed nothing is only restored, and no attempt is recorded.
    idle = last_step == step and evaluated and was_finished and not start.damaged
    tracking = Tracking(options)

    def take_over() -> tuple[RunWriter | None, HistoryWriter | None]:
        if not hosts.is_first():
            return None, None
        replay = Replay(
            directory,
            attempt,
            launch.settings,
            computes_records=announcements.computes_records(pipeline),
            transform_may_change=drift.covers(options.allow_change, drift.TRANSFORM),
        )
        owner = RunWriter(
            directory, lock or _lock_new(directory, cleanup), attempt, options.retention
        )
        cleanup.callback(owner.inbox.close)
        if not idle:
            owner.begin(start.damaged, leaves.total_bytes(start.state))
            tracking.open(directory, attempt, history, evaluated, cleanup)
        owner.take_stock(history)
        return owner, HistoryWriter(owner.history, replay)

    owner, scribe = hosts.together("begin the attempt", take_over)
    if not idle and hosts.count() > 1:
        started = hosts.on_first("when the attempt began", lambda: attempt.started)
        hosts.together("see the attempt", lambda: _require_shared(directory, number, started))
    announcements.announce(start, attempt, launch)
    if by_hand:
        log.info("it was ended early, for good; `jaxresume fork` goes on from its checkpoint")
    environment.warn_of_a_gpu_step(start.batch_sharding.mesh, launch.settings)
    return AttemptContext(
        state=StateGuard(start.state, resumed=step > 0),
        moment=Moment(step, saved.get("epoch", 0), start.cursor.epoch, last_step == step),
        last_step=last_step,
        evaluated=evaluated,
        standing=EarlyStoppingState(
            **(row.get("standing") if done else None) or saved.get("standing", {})
        ),
        batch_sharding=start.batch_sharding,
        constants={
            "attempt": number,
            "conditions": asdict(conditions),
            "changes": start.changes,
            "outline": start.outline,
            "mesh": placement.describe_mesh(start.batch_sharding.mesh),
            "retention": asdict(options.retention),
            "evaluation": {
                "on": options.evaluate is not None,
                "every_steps": options.triggers.eval_every_steps,
            },
        },
        agreement=agreement,
        feed=feed,
        ledger=StepRecorder(scribe, Totals(**saved.get("totals", {})), options.max_skipped_steps),
        saver=Saver(directory.checkpoints, owner, step),
        owner=owner,
        tracking=tracking,
    )


def _is_ours(directory: RunDirectory) -> bool:
    """Whether this is host 0, and there is a run to take the lock of."""
    return hosts.is_first() and bool(
        directory.exists() or directory.numbers() or directory.checkpoints.steps()
    )


def _lock(directory: RunDirectory, cleanup: contextlib.ExitStack) -> Lock:
    lock = Lock(directory.path)
    cleanup.callback(lock.release)
    return lock


def _lock_new(directory: RunDirectory, cleanup: contextlib.ExitStack) -> Lock:
    if os.path.isfile(directory.path):
        raise Refused(f"{directory.path} is a file, so it cannot be the run's directory.")
    files.make_folder(directory.path, parents=True)
    lock = _lock(directory, cleanup)
    if directory.numbers():
        raise Refused(f"Another process has just started the run {directory.path}.")
    return lock


def _require_shared(directory: RunDirectory, number: int, started: float) -> None:
    deadline = time.monotonic() + _SHARING_SECONDS
    while getattr(RunDirectory(directory.path).attempt(number), "started", None) != started:
        if time.monotonic() > deadline:
            raise Refused(
                f"The hosts do not share {directory.path}: what host 0 wrote there cannot be seen "
                "here. Keep the run in a bucket, or on a file system that every host mounts."
            )
        time.sleep(0.2)


def _what_hosts_share(
    directory: RunDirectory, steps: list[int], pipeline: Pipeline, launch: Launch, options: Options
) -> dict[str, Any]:
    return {
        "the run directory": str(directory.path),
        "the newest checkpoints": steps[-3:],
        "the number of checkpoints": len(steps),
        "the training data": launch.data,
        "the limits": [options.steps, pipeline.batching.epochs, options.max_skipped_steps],
        "when to save and evaluate": [asdict(options.triggers), options.evaluate is None],
        "allow_change": sorted(options.allow_change),
        "whether to use init_from": options.init_from is None,
        **launch.settings.values,
        **launch.stream,
    }


def _look_back(directory: RunDirectory, history: History, start: Start) -> tuple[Line, int, bool]:
    """The row of the restored step, this attempt's number, and whether the last one finished."""
    latest = directory.latest()
    ending = directory.ending(latest.number) if latest else None
    number = max([0, start.saved.get("attempt", 0), *directory.numbers()]) + 1
    return history.row(start.step), number, bool(ending and ending.get("outcome") == "finished")


def _launch(pipeline: Pipeline, options: Options, watched: Watched) -> Launch:
    stream: dict[str, Any] = {
        "seed": pipeline.sampler.seed,
        "data.shuffle": pipeline.sampler.shuffle,
        "data.tail": pipeline.batching.tail,
        drift.BATCH_SIZE: pipeline.batching.batch_size,
    }
    if pipeline.mixture:
        stream |= {drift.weight_key(name): x for name, x in pipeline.mixture.weights.items()}
    settings = options.settings
    known = [*stream, drift.TRANSFORM, *settings.values, *drift.flatten(settings.config)]
    for name in options.allow_change:
        if not any(drift.covers([name], key) for key in known):
            log.warning(f"allow_change names {name}, which is no setting. {suggest(name, known)}")
    data = fingerprint(pipeline.source, watched)
    return Launch(settings, stream, data, options.allow_change, options.batch_sharding)


def _last_step(pipeline: Pipeline, options: Options, cursor: Cursor, step: int) -> int | None:
    left = pipeline.batching.steps_left(cursor)
    limits = [options.steps, None if left is None else step + left]
    return min((max(step, limit) for limit in limits if limit is not None), default=None)
