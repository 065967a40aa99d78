"""The first writes of an attempt that has passed its checks, and the parts for its loop."""

import os
import time
from dataclasses import replace

from jaxresume import hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.errors import Refused
from jaxresume.run.context import AttemptContext, Opening
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.recorder import StepRecorder
from jaxresume.run.recovery.recoverer import Recoverer
from jaxresume.run.resume import announcements, placement
from jaxresume.run.resume.first_step import Checked
from jaxresume.run.resume.looking import Found
from jaxresume.run.resume.plan import Launch, Plan
from jaxresume.run.resume.replay import Replay
from jaxresume.run.resume.restoring import Start
from jaxresume.run.saving.frozen import FrozenLeaves
from jaxresume.run.saving.saver import Saver
from jaxresume.run.state import StateGuard
from jaxresume.run.tracking.reporter import Reporter
from jaxresume.run.tracking.speed import Speedometer
from jaxresume.run.writer import NullWriter, RunWriter
from jaxresume.storage import files
from jaxresume.storage.lock import Lock, describe_process

# How long a network file system may take to show another host's new file.
_SHARING_SECONDS = 10


def begin(opening: Opening, found: Found, checked: Checked) -> AttemptContext:
    run, start, plan = opening.directory, found.start, checked.plan
    attempt, reporter = _attempt(opening, start, checked), Reporter(opening.options)
    writer = hosts.together(
        "begin the attempt", lambda: _writer(opening, found, plan, attempt, reporter)
    )
    if not plan.only_restores and hosts.count() > 1:
        _require_shared(opening, attempt)
    announcements.announce(replace(start, cursor=checked.cursor), plan, attempt, found.launch)
    stored_once = FrozenLeaves(run.frozen, found.frozen_names, start.checkpoint, writer.check)
    recoverer = found.recovering.recoverer(attempt, start.facts, writer)
    return AttemptContext(
        directory=run,
        plan=plan,
        facts=_facts(opening, attempt, start, found.launch),
        state=StateGuard(start.state, resumed=start.step > 0),
        loader=checked.loader,
        agreement=found.agreement,
        recorder=_recorder(opening, writer, start, recoverer),
        saver=Saver(
            run.checkpoints, writer, start.step, stored_once if found.frozen_names else None
        ),
        writer=writer,
        reporter=reporter,
        recoverer=recoverer,
    )


def _writer(
    opening: Opening, found: Found, plan: Plan, attempt: Attempt, reporter: Reporter
) -> RunWriter | NullWriter:
    """On host 0, this records the attempt."""
    if not hosts.is_first():
        return NullWriter()
    run, start = opening.directory, found.start
    replay = Replay(run, attempt, found.launch)
    lock = found.lock or _lock_new_run(opening)
    writer = RunWriter(run, lock, attempt, opening.options.retention, replay)
    opening.cleanup.callback(writer.inbox.close)
    if not plan.only_restores:
        writer.begin(start.damaged, *_bytes_to_write(start, found.frozen_names))
        found.recovering.record(attempt, writer)
        reporter.open(run, attempt, found.history, plan.evaluated, opening.cleanup)
    writer.read_checkpoints(found.history)
    return writer


def require_no_file(path: files.Path) -> None:
    if os.path.isfile(path):
        raise Refused(f"{path} is a file, so it cannot be the run's directory.")


def _lock_new_run(opening: Opening) -> Lock:
    path = opening.directory.path
    require_no_file(path)
    files.make_folder(path, parents=True)
    lock = opening.take_lock()
    if opening.directory.numbers():
        raise Refused(f"Another process has just started the run {path}.")
    return lock


def _attempt(opening: Opening, start: Start, checked: Checked) -> Attempt:
    return Attempt(
        number=checked.plan.attempt,
        step=start.step,
        origin=start.facts.attempt or None,
        launched=opening.options.launched,
        started=time.time(),
        process=describe_process(),
        last_step=checked.plan.last_step,
        conditions=checked.conditions,
        changes=checked.changes,
        config=opening.options.settings.config,
        cursor=checked.cursor.to_state(),
    )


def _facts(opening: Opening, attempt: Attempt, start: Start, launch: Launch) -> RunFacts:
    options = opening.options
    return RunFacts(
        attempt=attempt.number,
        conditions=attempt.conditions,
        changes=attempt.changes,
        outline=start.outline,
        mesh=placement.describe_mesh(start.mesh),
        retention=options.retention,
        evaluation={
            "on": options.evaluate is not None,
            "every_steps": options.triggers.eval_every_steps,
        },
        objects=launch.checksums,
    )


def _recorder(
    opening: Opening, writer: RunWriter | NullWriter, start: Start, recoverer: Recoverer
) -> StepRecorder:
    options = opening.options
    speedometer = Speedometer(
        start.mesh, options.tokens_per_example, options.flops_per_example, options.peak_flops
    )
    totals = start.facts.totals
    return StepRecorder(writer, totals, options.max_skipped_steps, speedometer, recoverer)


def _require_shared(opening: Opening, attempt: Attempt) -> None:
    started = hosts.on_first("when the attempt began", lambda: attempt.started)
    path, deadline = opening.directory.path, time.monotonic() + _SHARING_SECONDS

    def wait_for_it() -> None:
        while getattr(RunDirectory(path).attempt(attempt.number), "started", None) != started:
            if time.monotonic() > deadline:
                raise Refused(
                    f"The hosts do not share {path}: what host 0 wrote there cannot be seen "
                    "here. Keep the run in a bucket, or on a file system that every host "
                    "mounts."
                )
            time.sleep(0.2)

    hosts.together("see the attempt", wait_for_it)


def _bytes_to_write(start: Start, frozen_names: list[str]) -> tuple[int, int]:
    """The size of one checkpoint, and the size of the frozen copy unless it is already stored."""
    named, saved = leaves.named(start.state), start.checkpoint
    once = leaves.total_bytes([named[name] for name in frozen_names])
    is_stored = saved is not None and saved.in_frozen_copy == set(frozen_names)
    return leaves.total_bytes(start.state) - once, 0 if is_stored else once
