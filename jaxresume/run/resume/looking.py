"""Lock the run, describe this launch, restore, and see where the run stands."""

from dataclasses import asdict, dataclass, replace

from jaxresume import dry_run, hosts
from jaxresume.checkpoint.leaves import Tree
from jaxresume.data import formats
from jaxresume.data.images import classes
from jaxresume.errors import suggest
from jaxresume.messages import log
from jaxresume.run.context import Opening
from jaxresume.run.control.agreement import Agreement
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Evaluation
from jaxresume.run.recovery.going_back import GoingBack
from jaxresume.run.resume import drift, restoring, strictness
from jaxresume.run.resume.head_start import HeadStart
from jaxresume.run.resume.plan import Launch, SavedRun
from jaxresume.run.resume.repair import Repairer
from jaxresume.run.resume.restoring import Start
from jaxresume.run.saving import frozen
from jaxresume.storage import paths
from jaxresume.storage.documents import Document
from jaxresume.storage.lock import Lock


@dataclass(frozen=True)
class Found:
    lock: Lock | None  # None if the run is new, in a check, and on every host but the first
    launch: Launch
    recovering: GoingBack
    agreement: Agreement
    head_start: HeadStart
    start: Start
    frozen_names: list[str]
    history: History
    saved: SavedRun


def look(opening: Opening, state: Tree) -> Found:
    exists, lock = hosts.together("lock the run", lambda: _lock_if_it_exists(opening))
    launch = hosts.together("look at the data", lambda: _launch(opening))
    recovering = GoingBack(opening.directory, opening.options, exists)
    launch = replace(launch, undone_through=recovering.stored.undone_through)
    agreement = Agreement()
    head_start = HeadStart(opening.dataset, state, launch, agreement.share, opening.watched)
    opening.cleanup.callback(head_start.close)
    start = _restore(opening, state, launch, lock, recovering, head_start)
    strictness.require_resumable(opening.dataset, launch)
    frozen_names = frozen.select(start.state, opening.options.frozen)
    history = History(opening.directory, start.facts.attempt or None, start.step)
    saved = _look_back(opening, start, history)
    return Found(
        lock, launch, recovering, agreement, head_start, start, frozen_names, history, saved
    )


def _lock_if_it_exists(opening: Opening) -> tuple[bool, Lock | None]:
    """Whether the run exists, and its lock. Both are set only on host 0."""
    # A new run's directory is created later, after all the checks have passed.
    run = opening.directory
    paths.require_fit_for_checkpoints(run.frozen.path if opening.options.frozen else run.path)
    run.require_outside_other_runs()
    exists = hosts.is_first() and bool(run.exists() or run.numbers() or run.checkpoints.steps())
    return exists, opening.take_lock() if exists and not dry_run.current() else None


def _launch(opening: Opening) -> Launch:
    options, settings = opening.options, opening.options.settings
    described = opening.dataset.describe(opening.watched, opening.directory.recorded_data)
    known = [
        *described.stream,
        drift.BATCH_RAMP,
        drift.TRANSFORM,
        drift.OBJECTS,
        drift.CODE,
        *settings.values,
        *drift.flatten(settings.config),
    ]
    for name in options.allow_change:
        if not any(drift.covers([name], key) for key in known):
            hint = suggest(name, known)
            log.warning(f"allow_change names {name}, which is not a setting. {hint}")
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
    opening: Opening,
    state: Tree,
    launch: Launch,
    lock: Lock | None,
    recovering: GoingBack,
    head_start: HeadStart,
) -> Start:
    run, options = opening.directory, opening.options
    steps = hosts.together("list the checkpoints", run.checkpoints.steps)
    hosts.require_same("the launch", _what_hosts_share(opening, steps, launch))
    sources = (opening.dataset.source, *launch.settings.evaluation_sources)
    classes.announce(*sources)
    has_saved = hosts.on_first("has it saved", lambda: bool(steps) or run.has_ever_saved())
    if has_saved:
        for source in sources:
            formats.warn_of_unknown_format(source)
        repairer = Repairer(run, lambda: restoring.afresh(state, options).state, lock)
        start = restoring.from_checkpoint(
            run,
            recovering.order_of_restoring(steps),
            state,
            launch,
            opening.dataset,
            options.batch_sharding,
            repairer,
            head_start.beside,
        )
    else:
        hosts.together("check the format", lambda: [*map(formats.require_known_format, sources)])
        start = restoring.afresh(state, options)
    hosts.require_same("the state's outline", start.outline)
    start.cursor = opening.dataset.adopt(start.cursor, start.step)
    return start


def _what_hosts_share(opening: Opening, steps: list[int], launch: Launch) -> Document:
    options = opening.options
    return {
        "the run directory": str(opening.directory.path),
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


def _look_back(opening: Opening, start: Start, history: History) -> SavedRun:
    run = opening.directory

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
        steps_left=opening.dataset.steps_left(start.cursor),
        evaluation=Evaluation.from_line(line),
        last_attempt=last_attempt,
        last_attempt_finished=finished,
        has_damaged_checkpoints=bool(start.damaged),
    )
