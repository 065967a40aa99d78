"""Open a run: look at it, restore it, plan the attempt, and only then write for the first time."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from jaxresume import hosts, library_logs
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.facts import NO_MORE_BATCHES, Conditions, ConsentedChange, RunFacts
from jaxresume.checkpoint.leaves import Tree
from jaxresume.data import formats
from jaxresume.data.fingerprint import Watched
from jaxresume.data.images import classes
from jaxresume.errors import Refused, suggest
from jaxresume.messages import log
from jaxresume.run.control.agreement import Agreement
from jaxresume.run.datasets.pipeline import PipelineLoader
from jaxresume.run.datasets.protocol import Dataset, Loader, Place
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Evaluation
from jaxresume.run.options import Options
from jaxresume.run.recorder import StepRecorder
from jaxresume.run.recovery.going_back import GoingBack
from jaxresume.run.recovery.recoverer import Recoverer
from jaxresume.run.resume import (
    announcements,
    compiled,
    drift,
    environment,
    placement,
    preloading,
    restoring,
    strictness,
)
from jaxresume.run.resume.code_check import FirstStep, check_code
from jaxresume.run.resume.head_start import HeadStart
from jaxresume.run.resume.mending import Mender
from jaxresume.run.resume.plan import Launch, Plan, SavedRun, check_first_batch, make_plan
from jaxresume.run.resume.replay import Replay
from jaxresume.run.resume.restoring import Start
from jaxresume.run.resume.unchecked import check_what_is_left
from jaxresume.run.saving import frozen
from jaxresume.run.saving.frozen import FrozenLeaves
from jaxresume.run.saving.saver import Saver
from jaxresume.run.state import StateGuard
from jaxresume.run.tracking.reporter import Reporter
from jaxresume.run.tracking.speed import Speedometer
from jaxresume.run.writer import NullWriter, RunWriter
from jaxresume.storage import files, paths
from jaxresume.storage.documents import Document
from jaxresume.storage.lock import Lock, describe_process

# How long a network file system may take to show another host's new file.
_SHARING_SECONDS = 10


@dataclass(frozen=True)
class AttemptContext:
    """An attempt that has passed its checks, with the parts that the loop drives."""

    directory: RunDirectory
    plan: Plan
    facts: RunFacts  # what all its checkpoints say of the run
    state: StateGuard
    loader: Loader
    agreement: Agreement
    recorder: StepRecorder
    saver: Saver
    writer: RunWriter | NullWriter
    reporter: Reporter
    recoverer: Recoverer


@dataclass(frozen=True)
class Opening:
    """What has to be closed is left with `cleanup`. Reads of the data happen inside `watched`."""

    directory: RunDirectory
    dataset: Dataset
    options: Options
    cleanup: contextlib.ExitStack
    watched: Watched
    take_lock: Callable[[], Lock]  # It stays held for the next attempt of this process.

    def open(self, state: Tree) -> AttemptContext:
        self.cleanup.enter_context(compiled.checked_cache())
        self.cleanup.enter_context(library_logs.quiet_orbax())
        compiled.use_one_cache_or_none()
        compiled.keep_small_programs()
        self.cleanup.enter_context(preloading.for_run(self.directory.path))
        lock = hosts.together("lock the run", self._lock_if_it_exists)
        launch = hosts.together("look at the data", self._launch)
        recovering = GoingBack(self.directory, self.options, exists=lock is not None)
        launch = replace(launch, undone_through=recovering.stored.undone_through)
        agreement = Agreement()
        head_start = HeadStart(self.dataset, state, launch, agreement.share, self.watched)
        self.cleanup.callback(head_start.close)
        start = self._restore(state, launch, lock, recovering, head_start)
        strictness.require_resumable(self.dataset, launch)
        frozen_names = frozen.select(start.state, self.options.frozen)
        history = History(self.directory, start.facts.attempt or None, start.step)
        saved = self._look_back(start, history)
        plan = make_plan(saved, launch)

        found = environment.describe(start.mesh, launch.settings, self.dataset.source)
        conditions = Conditions(launch.settings.values, launch.stream, launch.data, found)
        changes = start.changes
        is_known = not start.step or saved.facts.next_batch is not None
        place = Place(start.step, start.cursor, start.position, is_known)
        loader = head_start.loader(start.batch_sharding, place)
        if not plan.moment.last:
            saved = recovering.without_doubtful_batch(saved)
            with self.watched():
                digest = loader.first_digest()
            changes, warning = check_first_batch(digest, saved, changes, conditions, launch)
            if warning:
                strictness.warn_of_another_batch(warning, launch)
            if not is_known and isinstance(loader, PipelineLoader):
                check_what_is_left(digest, start.step, loader, history, launch)
            if batches := recovering.gap_after(start.step):
                gap = self.dataset.pass_over(loader, place, agreement.share, batches, self.watched)
                recovering.note_gap(start.cursor, gap.batches, conditions)
                if gap.loader is not loader:
                    self.cleanup.callback(gap.loader.close)
                loader, start.cursor = gap.loader, gap.cursor
                steps_left = self.dataset.steps_left(gap.cursor)
                saved = replace(saved, next_epoch=gap.cursor.epoch, steps_left=steps_left)
                plan = make_plan(saved, launch)
                with self.watched():
                    digest = loader.first_digest()
            if digest == NO_MORE_BATCHES:
                plan = make_plan(replace(saved, steps_left=0), launch)
            elif code := self.options.step_code:
                first = FirstStep(code, start.state, loader.first_batch(), plan.last_step)
                changes, conditions = check_code(first, saved, changes, conditions, launch)

        attempt, reporter = self._attempt(plan, start, conditions, changes), Reporter(self.options)

        def begin() -> RunWriter | NullWriter:
            if not hosts.is_first():
                return NullWriter()
            replay = Replay(self.directory, attempt, launch)
            held = lock or self._lock_new_run()
            writer = RunWriter(self.directory, held, attempt, self.options.retention, replay)
            self.cleanup.callback(writer.inbox.close)
            if not plan.only_restores:
                writer.begin(start.damaged, *_bytes_to_write(start, frozen_names))
                recovering.record(attempt, writer.check)
                reporter.open(self.directory, attempt, history, plan.evaluated, self.cleanup)
            writer.take_stock(history)
            return writer

        writer = hosts.together("begin the attempt", begin)
        if not plan.only_restores and hosts.count() > 1:
            self._require_shared(attempt)
        announcements.announce(start, plan, attempt, launch)
        stored_once = FrozenLeaves(
            self.directory.frozen, frozen_names, start.checkpoint, writer.check
        )
        recoverer = recovering.recoverer(attempt, start.facts, writer.check)
        return AttemptContext(
            directory=self.directory,
            plan=plan,
            facts=self._facts(attempt, start, launch),
            state=StateGuard(start.state, resumed=start.step > 0),
            loader=loader,
            agreement=agreement,
            recorder=self._recorder(writer, start, recoverer),
            saver=Saver(
                self.directory.checkpoints,
                writer,
                start.step,
                stored_once if frozen_names else None,
            ),
            writer=writer,
            reporter=reporter,
            recoverer=recoverer,
        )

    def _recorder(
        self, writer: RunWriter | NullWriter, start: Start, recoverer: Recoverer
    ) -> StepRecorder:
        options = self.options
        speedometer = Speedometer(
            start.mesh, options.tokens_per_example, options.flops_per_example, options.peak_flops
        )
        totals = start.facts.totals
        return StepRecorder(writer, totals, options.max_skipped_steps, speedometer, recoverer)

    def _lock_if_it_exists(self) -> Lock | None:
        """On host 0. A new run's directory is made only once nothing is left to refuse."""
        run = self.directory
        paths.require_fit_for_checkpoints(run.frozen.path if self.options.frozen else run.path)
        run.require_outside_other_runs()
        exists = hosts.is_first() and (run.exists() or run.numbers() or run.checkpoints.steps())
        return self.take_lock() if exists else None

    def _lock_new_run(self) -> Lock:
        path = self.directory.path
        if os.path.isfile(path):
            raise Refused(f"{path} is a file, so it cannot be the run's directory.")
        files.make_folder(path, parents=True)
        lock = self.take_lock()
        if self.directory.numbers():
            raise Refused(f"Another process has just started the run {path}.")
        return lock

    def _launch(self) -> Launch:
        options, settings = self.options, self.options.settings
        described = self.dataset.describe(self.watched, self.directory.recorded_data)
        known = [
            *described.stream,
            drift.TRANSFORM,
            drift.OBJECTS,
            drift.CODE,
            *settings.values,
            *drift.flatten(settings.config),
        ]
        for name in options.allow_change:
            if not any(drift.covers([name], key) for key in known):
                hint = suggest(name, known)
                log.warning(f"allow_change names {name}, which is no setting. {hint}")
        return Launch(
            settings,
            described.stream,
            described.data,
            options.allow_change,
            computes_records=described.computes_records,
            epochs=described.epochs,
            objects=described.objects,
            evaluates=options.evaluate is not None,
            steps=options.steps,
        )

    def _restore(
        self,
        state: Tree,
        launch: Launch,
        lock: Lock | None,
        recovering: GoingBack,
        head_start: HeadStart,
    ) -> Start:
        run, options = self.directory, self.options
        steps = hosts.together("list the checkpoints", run.checkpoints.steps)
        hosts.require_same("the launch", self._what_hosts_share(steps, launch))
        sources = (self.dataset.source, launch.settings.evaluation_source)
        classes.announce(*sources)
        has_saved = hosts.on_first("has it saved", lambda: bool(steps) or run.has_ever_saved())
        if has_saved:
            for source in sources:
                formats.warn_of_unknown_format(source)
            mender = Mender(run, lambda: restoring.afresh(state, options).state, lock)
            start = restoring.from_checkpoint(
                run,
                recovering.order_of_restoring(steps),
                state,
                launch,
                options.batch_sharding,
                mender,
                head_start.beside,
            )
        else:
            hosts.together(
                "check the format", lambda: [*map(formats.require_known_format, sources)]
            )
            start = restoring.afresh(state, options)
        hosts.require_same("the state's outline", start.outline)
        start.cursor = self.dataset.adopt(start.cursor)
        return start

    def _what_hosts_share(self, steps: list[int], launch: Launch) -> Document:
        options = self.options
        return {
            "the run directory": str(self.directory.path),
            "the newest checkpoints": steps[-3:],
            "the number of checkpoints": len(steps),
            "the training data": launch.data,
            "the limits": [options.steps, launch.epochs, options.max_skipped_steps],
            "when to save and evaluate": [asdict(options.triggers), options.evaluate is None],
            "allow_change": sorted(options.allow_change),
            "strict": launch.settings.strict,
            "whether train_step is given": options.step_code is not None,
            "whether to use init_from": options.init_from is None,
            "the frozen leaves": options.frozen,
            "on_spike": options.on_spike and asdict(options.on_spike),
            **launch.settings.values,
            **launch.stream,
        }

    def _look_back(self, start: Start, history: History) -> SavedRun:
        run = self.directory

        def read() -> tuple[Document, int, bool]:
            latest, evaluation = run.latest(), history.evaluation(start.step)
            ending = run.ending(latest.number) if latest else None
            finished = bool(ending and ending["outcome"] == "finished")
            line = evaluation.to_line(start.step) if evaluation else {}
            return line, max(run.numbers(), default=0), finished

        line, last_attempt, finished = hosts.on_first("look back", read)
        return SavedRun(
            step=start.step,
            facts=start.facts,
            next_epoch=start.cursor.epoch,
            steps_left=self.dataset.steps_left(start.cursor),
            evaluation=Evaluation.from_line(line),
            last_attempt=last_attempt,
            last_attempt_finished=finished,
            has_damaged_checkpoints=bool(start.damaged),
        )

    def _attempt(
        self, plan: Plan, start: Start, conditions: Conditions, changes: list[ConsentedChange]
    ) -> Attempt:
        return Attempt(
            number=plan.attempt,
            step=start.step,
            origin=start.facts.attempt or None,
            launched=self.options.launched,
            started=time.time(),
            process=describe_process(),
            last_step=plan.last_step,
            conditions=conditions,
            changes=changes,
            config=self.options.settings.config,
            cursor=start.cursor.to_state(),
        )

    def _facts(self, attempt: Attempt, start: Start, launch: Launch) -> RunFacts:
        options = self.options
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

    def _require_shared(self, attempt: Attempt) -> None:
        started = hosts.on_first("when the attempt began", lambda: attempt.started)
        path, deadline = self.directory.path, time.monotonic() + _SHARING_SECONDS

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
    """For each checkpoint, and once for the frozen leaves unless they are stored already."""
    named, saved = leaves.named(start.state), start.checkpoint
    once = leaves.total_bytes([named[name] for name in frozen_names])
    is_stored = saved is not None and saved.in_frozen_copy == set(frozen_names)
    return leaves.total_bytes(start.state) - once, 0 if is_stored else once
