"""One host of a leg, as a process of its own: make each step again, and compare it."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace

from jaxresume import library_logs, messages
from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.facts import PIPELINE, RunFacts
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import read
from jaxresume.data import fingerprint
from jaxresume.data.cursor import Cursor
from jaxresume.messages import log
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.positions import Arrangement
from jaxresume.run.directory.rows import read_rows
from jaxresume.run.resume import drift, placement, plan
from jaxresume.storage.documents import Document
from jaxresume.tools import local_hosts
from jaxresume.tools.audit import differences, last_checkpoint, route, surroundings
from jaxresume.tools.audit.differences import Difference
from jaxresume.tools.audit.leg import Leg, Segment
from jaxresume.tools.audit.training import Point, Training, save

_PROGRESS_SECONDS = 10


class _Over(Exception):
    """There is nothing more to find out."""


class _Auditor:
    """Trains a leg. It goes on after a difference, to find the last checkpoint's wrong leaves."""

    _training: Training
    _point: Point

    def __init__(self, leg: Leg) -> None:
        self._leg, self._found = leg, leg.findings
        self._directory, self._scratch = RunDirectory(leg.run), route.Scratch(leg.scratch)
        self._latest = self._directory.latest() or self.attempt(leg.segments[-1])
        self._doubt_of_batches = ""
        self._said_at = time.monotonic()

    def attempt(self, segment: Segment) -> Attempt:
        attempt = self._directory.attempt(segment.attempt)
        assert attempt
        return attempt

    def audit(self) -> None:
        before: Segment | None = None
        try:
            for segment in self._leg.segments:
                self._begin(segment, before)
                self._training.pass_over(segment.left_out)
                self._make_steps(segment)
                before = segment
            if self._leg.segments[-1].last == self._leg.end:
                self._compare_checkpoint(self._leg.segments[-1])
            else:
                self._hand_over()
        except _Over:
            self._found.is_over = True

    def _note(self, difference: Difference, *, ends: bool = False) -> None:
        found = self._found
        found.difference = found.difference or difference
        if ends or found.difference.doubt:
            raise _Over

    def _begin(self, segment: Segment, before: Segment | None) -> None:
        """Set up as the attempt did. If nothing had changed, the data is read on with no break."""
        attempt = self.attempt(segment)
        log.info(
            f"{messages.steps(segment.first, segment.last)}, which attempt {segment.attempt} made"
        )
        if before is None:
            self._set_up(segment, attempt)
            self._point = self._first_point(segment.first - 1)
        cursor = self._cursor_for(segment, attempt)
        if before:
            earlier = self.attempt(before)
            is_alike = (before.config, earlier.last_step) == (segment.config, attempt.last_step)
            if is_alike and earlier.changes == attempt.changes and cursor == self._point.cursor:
                return
            self._training.stop_reading(self._point)
            self._set_up(segment, attempt)
            self._training.take_over(self._point)
        self._point.cursor = self._training.dataset.adopt(cursor, self._point.step)
        self._training.read_from(self._point)

    def _set_up(self, segment: Segment, attempt: Attempt) -> None:
        self._training = training = Training(segment, attempt)
        found, recorded, now = self._found, attempt.conditions, training.described
        mesh = placement.mesh_of(training.program.batch_sharding)
        doubt, of_batches = surroundings.doubt(
            attempt, training.config, mesh, training.dataset.source
        )
        edited = surroundings.later_consent(self._latest, [drift.CODE], segment.last)
        found.doubt = found.doubt or doubt or edited
        self._doubt_of_batches = of_batches if now.computes_records else ""
        if changes := training.changed_defaults(attempt):
            found.changed_defaults = differences.listed(map(str, changes))
        if recorded.is_pipeline != (PIPELINE in now.data):
            kind = "a pipeline" if recorded.is_pipeline else "a source of records"
            how = f"The run read {kind}, and the task now gives another kind of data."
            self._note(Difference(segment.first, "data", how), ends=True)
        if not recorded.is_pipeline and (why := fingerprint.difference(recorded.data, now.data)):
            found.changed_data = f"The training data is not what the run read: {why}."
            if recorded.data["records"] != now.data["records"]:
                self._note(Difference(segment.first, "data", ""), ends=True)

    def _first_point(self, step: int) -> Point:
        if not step:
            return self._training.initial_point()
        path = self._scratch.checkpoint(step)
        saved = manifest.read(path)
        outline = placement.outline(self._training.program.abstract_state)
        if problems := plan.differences(saved.run.outline, outline):
            how = (
                f"The task's state does not fit checkpoint {step}: {differences.listed(problems)}."
            )
            self._note(Difference(step + 1, "task", how), ends=True)
        try:
            return self._training.restore(path, saved)
        except Damaged as damage:
            how = f"Checkpoint {step} is damaged: {damage}."
            self._note(Difference(step, "checkpoint", how))
            raise _Over from damage

    def _cursor_for(self, segment: Segment, attempt: Attempt) -> Cursor:
        """Where to read from. The attempt's own cursor knows what a fork or a recovery skips."""
        reached = self._point.cursor
        if attempt.step != self._point.step or not attempt.cursor:
            return reached
        begun = Cursor.from_state(attempt.cursor)
        if segment.left_out and not attempt.conditions.is_pipeline:
            batching = Arrangement(attempt.conditions.stream, attempt.conditions.data).batching
            reached = batching.after_step(reached, attempt.step)
            reached = batching.passing_over(reached, segment.left_out)
        may_skip = route.may_be_forked_at(self._directory, attempt.step)
        if how := differences.of_places(reached, begun, may_skip):
            where = f"Attempt {attempt.number} did not begin where step {attempt.step} had ended."
            self._note(Difference(segment.first, "records", f"{where} {how}"))
        return begun

    def _make_steps(self, segment: Segment) -> None:
        training, point, found = self._training, self._point, self._found
        for recorded in read_rows(self._scratch.history, segment.first, segment.last):
            if (made := training.step(point)) is None:
                how = "The pipeline ends where the run had a batch."
                self._note(Difference(recorded.step, "batch", how))
                raise _Over
            if not found.difference and (difference := differences.of_rows(recorded, made)):
                self._note(replace(difference, doubt=self._doubt_of(difference)))
            is_equal_so_far = not (found.difference or found.evaluation)
            if recorded.evaluation and self._leg.evaluates and is_equal_so_far:
                metrics = recorded.evaluation.metrics, training.evaluate(point)
                pair = training.comparable(*metrics, self.attempt(segment))
                found.evaluation = differences.of_evaluations(point.step, *pair)
                found.evaluations += found.evaluation is None
            if time.monotonic() - self._said_at >= _PROGRESS_SECONDS:
                self._said_at = time.monotonic()
                verdict = "it differs" if found.difference else "the same so far"
                log.info(f"step {point.step} of {self._leg.end}: {verdict}")

    def _doubt_of(self, difference: Difference) -> str:
        if difference.what == "records":
            return ""  # Their order is the same on every machine.
        if difference.what != "batch":
            return self._found.doubt or self._found.doubt_of_weights * (difference.step == 1)
        # A pipeline that did not resume exactly cannot be told what to give instead.
        since = self._point.step - self._latest.conditions.is_pipeline
        keys = (drift.TRANSFORM, drift.OBJECTS)
        return surroundings.later_consent(self._latest, keys, since) or self._doubt_of_batches

    def _hand_over(self) -> None:
        point = self._point
        self._training.stop_reading(point)
        facts = RunFacts(outline=placement.outline(point.state), totals=point.totals)
        save(point, self._scratch.checkpoint(point.step), facts)

    def _compare_checkpoint(self, segment: Segment) -> None:
        point, found, saved = self._point, self._found, manifest.read(self._scratch.goal)
        found.leaves = last_checkpoint.other_leaves(point, saved)
        if found.difference:
            return
        attempt, position = self.attempt(segment), read.iterator_state(self._scratch.goal)
        stored, name = Cursor.from_state(position), f"Checkpoint {saved.step}"
        may_skip = route.may_be_forked_at(self._directory, saved.step)
        if how := last_checkpoint.other_facts(point, attempt, saved, stored, may_skip):
            self._note(Difference(saved.step, "checkpoint", how))
        elif attempt.conditions.is_pipeline and not self._goes_on_alike(segment, position):
            how = f"{name} holds a state of the pipeline that leads to another batch."
            self._note(Difference(saved.step, "checkpoint", how))
        elif found.leaves:
            how = f"{name} is not the state that these steps lead to."
            self._note(Difference(saved.step, "checkpoint", how, found.doubt))

    def _goes_on_alike(self, segment: Segment, stored: dict[str, object]) -> bool:
        """Whether the checkpoint's pipeline state gives the same next batch as the audit's."""
        # A pipeline may describe one position in several ways, so the states may differ.
        point, coming = self._point, self._training.next_digest()
        self._training.stop_reading(point)
        if point.position[PIPELINE] == stored.get(PIPELINE):
            return True
        self._training = Training(segment, self.attempt(segment))
        self._training.read_from(replace(point, position=stored))
        return self._training.next_digest() == coming

    def close(self) -> None:
        if hasattr(self, "_training"):
            self._training.close()


def _retrain(order: Document, join: Callable[[], None]) -> Document:
    leg = Leg.from_json(order)
    auditor, first = _Auditor(leg), leg.segments[0]
    surroundings.imitate(auditor.attempt(first).conditions.environment, first.config)
    join()
    with library_logs.quiet_orbax():
        auditor.audit()
    auditor.close()
    return asdict(leg.findings)


if __name__ == "__main__":
    local_hosts.serve(_retrain)
