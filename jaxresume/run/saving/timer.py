"""When a timed save is due, and whether a save fits into the time that a notice leaves."""

import concurrent.futures
import time
from dataclasses import dataclass, field

from jaxresume import background, hosts, messages
from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.run.context import AttemptContext
from jaxresume.run.directory import lives
from jaxresume.run.options import Options
from jaxresume.run.saving.costs import STEPS_IN_FLIGHT, CostMeter
from jaxresume.run.saving.interval import Interval, Life, SaveCost, best_interval

# The interval while the earlier attempts are still being read.
_MEANWHILE_SECONDS = 60.0
# Storage that hangs must not hold up an exit.
_CLOSE_SECONDS = 1.0
# A metadata server is asked once a second.
_HEARING_SECONDS = 1.0


@dataclass(frozen=True)
class _Past:
    lives: list[Life] = field(default_factory=list)
    cost: SaveCost | None = None
    save_seconds: float | None = None


class SaveTimer:
    """Only host 0 measures and chooses. The others learn from its vote that a save is due."""

    def __init__(self, options: Options, context: AttemptContext) -> None:
        self._triggers, self._context = options.triggers, context
        self._directory, self._attempt = context.directory, context.facts.attempt
        self._chooses = hosts.is_first() and options.triggers.every == "auto"
        self._notice_time = options.notice_time if hosts.is_first() else None
        self._meter = CostMeter()
        self._first_step_at: float | None = None
        self._save_begun_at, self._was_saving = context.saver.begun_at, False
        self._past: _Past | None = None  # set by the thread that reads it
        self._interval: Interval | None = None
        self._recorded: Interval | None = None
        self._chore: concurrent.futures.Future[object] | None = None
        self._can_record, self._has_announced = True, False

    def is_up(self, now: float) -> bool:
        begun_at = self._context.saver.begun_at
        if not self._chooses or self._first_step_at is None:
            return self._triggers.timer_is_up(now - begun_at)
        seconds = self._interval.seconds if self._interval else _MEANWHILE_SECONDS
        # Wait longer until some steps have run with no save beside them. Without such steps, a cost
        # that was measured too low would never be corrected.
        if not self._meter.pace_is_fresh:
            seconds *= 2
        return now - max(begun_at, self._first_step_at) >= seconds

    def after_step(self) -> None:
        if not (self._chooses or self._notice_time):
            return
        saver, now = self._context.saver, time.monotonic()
        if self._first_step_at is None:
            self._first_step_at = now
            self._chore = background.start("past", self._read_past)
        is_saving = saver.busy
        saved = is_saving or self._was_saving or saver.begun_at != self._save_begun_at
        self._save_begun_at, self._was_saving = saver.begun_at, is_saving
        has_new_cost = self._meter.after_step(now, saved, self._context.writer.last_save)
        self._warn_if_notice_is_short()
        if self._chooses and self._past and (has_new_cost or self._interval is None):
            self._choose(self._past, now - self._first_step_at)
            self._announce_once()
        self._record()

    def leave_out_this_step(self) -> None:
        """The loop has spent time on something that is neither a step nor a save."""
        self._meter.leave_out_this_step()

    def forget_the_pace(self) -> None:
        """From this step on, steps take another time."""
        self._meter.forget_the_pace()

    def close(self) -> None:
        if self._first_step_at is None:
            return
        self._wait_for_chore()
        self._warn_if_notice_is_short()
        if self._chooses and self._past:
            if last := self._context.writer.last_save:
                self._meter.start_from(self._past.cost or SaveCost(last.duration, last.duration))
            self._choose(self._past, time.monotonic() - self._first_step_at)
            self._record()
            self._wait_for_chore()

    def _choose(self, past: _Past, trained: float) -> None:
        if past.cost:
            self._meter.start_from(past.cost)
        self._interval = best_interval(self._meter.cost, [*past.lives, Life(trained)])

    def _announce_once(self) -> None:
        if not self._has_announced and (chosen := self._interval) and chosen.save_cost:
            self._has_announced = True
            log.info(f"saving every {messages.duration(chosen.seconds)} for now: {chosen.why}")

    def _read_past(self) -> None:
        run, attempt, past = self._directory, self._attempt, _Past()
        try:
            past = _Past(
                lives.earlier_lives(run, attempt) if self._chooses else [],
                lives.earlier_cost(run, attempt) if self._chooses else None,
                lives.earlier_save_seconds(run, attempt) if self._notice_time else None,
            )
        except Error as error:
            log.warning(f"Saves are timed as if this were the run's first attempt. {error}")
        self._past = past

    def _record(self) -> None:
        """Store the interval for `status` and the next attempt, in the background."""
        if self._chore and self._chore.done():
            chore, self._chore = self._chore, None
            chore.result()
        if self._chore or not self._can_record or self._interval is self._recorded:
            return
        interval = self._recorded = self._interval

        def write() -> None:
            assert interval is not None
            try:
                lives.write_interval(self._directory, self._attempt, interval)
            except Error as error:
                self._can_record = False
                log.warning(f"`status` will not show the interval between saves. {error}")

        self._chore = background.start("interval", write)

    def _wait_for_chore(self) -> None:
        if self._chore:
            concurrent.futures.wait([self._chore], _CLOSE_SECONDS)

    def _warn_if_notice_is_short(self) -> None:
        if self._notice_time is None:
            return
        latest = self._context.writer.last_save
        save = latest.duration if latest else self._past and self._past.save_seconds
        if save and (text := short_notice(self._notice_time, save, self._meter.step_seconds or 0)):
            self._notice_time = None
            log.warning(text)


def short_notice(notice: float, save: float, step: float) -> str | None:
    """A warning if a stop may need more than the `notice`. All three are in seconds."""
    # A running save must end before the stop's own can begin. The steps in flight end meanwhile.
    needed = _HEARING_SECONDS + max(STEPS_IN_FLIGHT * step, save) + save
    if needed <= notice:
        return None
    shown = messages.duration
    wait = "a save that may already be running"
    if STEPS_IN_FLIGHT * step > save:
        wait = f"{STEPS_IN_FLIGHT} steps of {shown(step)}"
    return (
        f"A save may take longer than the notice allows. The notice leaves {shown(notice)}, and a "
        f"stop needs up to {shown(needed)}: {shown(_HEARING_SECONDS)} to hear it, then {wait}, "
        f"then {shown(save)} for its own save. The steps since the last checkpoint would then be "
        "lost. Use faster storage, or limit the loss with checkpoint.every: auto (every=). If the "
        "machine really gets more time, set train.notice_time (notice_time=)."
    )
