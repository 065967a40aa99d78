"""The trainer's steps with no `Run` around them: nothing is saved, tracked or decided."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass

import jax

from jaxresume import eval_sets, hosts, trainer
from jaxresume.checkpoint import leaves, manifest
from jaxresume.checkpoint.facts import RunFacts, Totals
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.checkpoint.reading import read
from jaxresume.checkpoint.write import Write
from jaxresume.config import arguments
from jaxresume.config.load import load
from jaxresume.data.cursor import Cursor
from jaxresume.data.digest import as_text
from jaxresume.errors import Refused
from jaxresume.run.datasets.choice import as_dataset
from jaxresume.run.datasets.pipeline import PipelineLoader
from jaxresume.run.datasets.protocol import Loader, Place
from jaxresume.run.directory.attempts import Attempt
from jaxresume.run.directory.rows import Metrics, Row
from jaxresume.run.resume import drift
from jaxresume.run.scalars import as_numbers
from jaxresume.run.set_names import set_of
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.tasks import init_from
from jaxresume.tasks.language_metrics import BITS_PER_BYTE, PERPLEXITY
from jaxresume.tools.audit import surroundings
from jaxresume.tools.audit.leg import Segment
from jaxresume.tools.recorded_config import open_task
from jaxresume.training import optimizer
from jaxresume.training.program import Program
from jaxresume.training.step import State

_IF_IT_HAS_MOVED = (
    "If something has moved, say where it is now: task.name=FILE:FUNCTION, data.train=PATH, "
    "data.eval=PATH or eval.sets.NAME=PATH. data.eval=null leaves the evaluations out."
)


@dataclass
class Point:
    """Where the audit's training stands."""

    step: int
    state: State
    cursor: Cursor
    position: Document  # as a checkpoint stores it; brought up to date when a loader is closed
    totals: Totals


class Training:
    """An attempt's task, data and compiled steps. All hosts make the same calls."""

    def __init__(self, segment: Segment, attempt: Attempt) -> None:
        self.config = config = load(segment.config)
        devices = surroundings.devices(attempt, config)
        _work_in(segment.working_directory)
        try:
            self._family, self._task = open_task(config, attempt)
        except Refused as error:
            raise Refused(f"{error} {_IF_IT_HAS_MOVED}") from error
        self.program = Program(self._task, config, devices)
        # A schedule may follow the run's length, so this is that length and not the audit's.
        self._train_step = self.program.train_step(attempt.last_step or 1)
        self.dataset = as_dataset(trainer.training_data(self._task, config))
        self.described = self.dataset.describe(
            contextlib.nullcontext, lambda: attempt.conditions.data
        )
        self._held_out = eval_sets.open_sets(self._task, config)
        self._shardings = jax.tree.map(lambda x: x.sharding, self.program.abstract_state)
        self._loader: Loader | None = None

    def changed_defaults(self, attempt: Attempt) -> list[drift.Change]:
        """Arguments of the task and the optimizer that are not those of the attempt."""
        config, recorded = self.config, attempt.conditions.settings
        defaults = {
            "task": arguments.defaults(self._family.make_task),
            "optimizer": optimizer.defaults(config.optimizer),
        }
        given = {"task": config.task.model_extra, "optimizer": config.optimizer.model_extra}
        now = drift.flatten(defaults) | drift.flatten(given)
        return [x for x in drift.changes(recorded, now) if x.key in recorded and x.key in now]

    def initial_point(self) -> Point:
        state = self.program.initial_state()
        if load_weights := init_from.for_run(self.config, self._family, self._task):
            state = self.program.with_new_optimizer(load_weights(state))
        return Point(0, state, Cursor(), {}, Totals())

    def restore(self, path: Path, saved: Manifest) -> Point:
        like, position = self.program.abstract_state, read.iterator_state(path)
        shardings = {name: leaf.sharding for name, leaf in leaves.named(like).items()}
        state = read.restore(path, saved, like, shardings)
        return Point(saved.step, state, Cursor.from_state(position), position, saved.run.totals)

    def take_over(self, point: Point) -> None:
        """Move a state that another `Training` made onto this one's mesh."""
        point.state = jax.device_put(point.state, self._shardings)

    def read_from(self, point: Point) -> None:
        place = Place(point.step, point.cursor, point.position)
        self._loader = self.dataset.for_training(self.program.batch_sharding, place, int)

    def pass_over(self, batches: int) -> None:
        """Skip batches of a pipeline. A stream's cursor is already past them."""
        if isinstance(self._loader, PipelineLoader):
            self._loader.pass_over(batches, contextlib.nullcontext)

    def next_digest(self) -> str:
        assert self._loader
        return self._loader.first_digest()

    def stop_reading(self, point: Point) -> None:
        if self._loader:
            point.position = self._loader.position(point.cursor)
        self.close()

    def close(self) -> None:
        if self._loader:
            self._loader.close()
            self._loader = None

    def step(self, point: Point) -> Row | None:
        """Move `point` one step on, and give the row for the history. None if the data ends."""
        assert self._loader
        if (loaded := next(self._loader, None)) is None:
            return None
        span = loaded.span
        point.state, metrics = self._train_step(point.state, loaded.batch)
        point.step, point.cursor = point.step + 1, span.end
        values = as_numbers(metrics)
        loss, weight, skipped = (values.pop(name) for name in ("loss", "loss_weight", "skipped"))
        weight = span.examples if weight is None else weight
        point.totals = point.totals.after(span.start.epoch, loss, weight, bool(skipped))
        return Row(
            step=point.step,
            epoch=span.start.epoch,
            offset=span.start.offset,
            examples=span.end.examples,
            batch=as_text(sum(hosts.gather("the batch's digest", loaded.digest))),
            records=loaded.records,
            loss=loss,
            skipped=bool(skipped),
            time=time.time(),
            metrics=values,
            epoch_loss=point.totals.mean_loss if span.ends_epoch else None,
        )

    def evaluate(self, point: Point) -> Metrics:
        return eval_sets.evaluate(self._held_out, self.program, point.state)

    def comparable(
        self, recorded: Metrics, made: Metrics, attempt: Attempt
    ) -> tuple[Metrics, Metrics]:
        """Both evaluations, without the metrics that only one of them is meant to have."""
        sets = self._held_out.data.keys() | attempt.eval_sets
        left_out = sets - self._held_out.data.keys()
        # An override may name a data.eval that only a later attempt had.
        had_main = any(not set_of(name, sets) for name in recorded)
        # These follow from the loss, and a run from before they existed lacks them.
        newer = {PERPLEXITY, BITS_PER_BYTE} - recorded.keys()
        return (
            {name: x for name, x in recorded.items() if not set_of(name, left_out)},
            {k: x for k, x in made.items() if set_of(k, sets) or (had_main and k not in newer)},
        )


def save(point: Point, path: Path, facts: RunFacts) -> None:
    """Save `point` for the next leg to resume from. All hosts call this together."""
    files.make_folder(path.parent)
    write = Write(path, point.step, point.position, lambda: None)
    write.begin(point.state, may_snapshot=False)
    write.wait()
    hosts.on_first(
        "write the manifest",
        lambda: manifest.write(path, write.checked_manifest(facts, read_back="nothing")),
    )


def _work_in(folder: str) -> None:
    """Find the task's relative paths and modules in `folder`, as the attempt did."""
    os.chdir(folder)
    sys.path.insert(0, folder)
