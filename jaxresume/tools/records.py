"""Which records made the batch of a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxresume.data import blending, fingerprint
from jaxresume.data.cursor import Span
from jaxresume.data.files import open_source
from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.order import digest_of_records
from jaxresume.data.sources import Columns
from jaxresume.errors import Error, ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.directory import positions, recoveries
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.positions import PastRecord, PastStep
from jaxresume.storage.files import PathLike


@dataclass(frozen=True)
class Records:
    step: int
    epoch: int
    batch: str
    loss: float | None
    records: list[int]  # in the batch's order, padding left out
    rows: list[dict[str, Any]]  # for each of those: its number, its epoch, its text if it has one
    left_out: list[dict[str, Any]]  # the same, for what a recovery passed over just before it


def records(run: PathLike, step: int, data: Sequence[str] = ()) -> Records:
    """The records in the batch of `step`. No code of the task is run.

    If the data has moved, `data` says where it is now: PATH, or NAME=PATH in a mixture.
    """
    directory = RunDirectory.existing(run)
    if (latest := directory.latest()) and latest.conditions.is_pipeline:
        raise Refused(
            f"records needs a jr.Stream. {directory.path} reads a pipeline of your own, which does "
            "not say which records make a batch. `jaxresume history` has each batch's digest."
        )
    found = positions.find(directory, step)
    if found is None:
        last = positions.last_step(directory)
        has = f"steps 1 to {last}" if last else "no steps yet"
        raise Refused(f"There is no step {step} in the history of {directory.path}: it has {has}.")
    span = Span(found.start, found.batching.after_batch(found.start))
    _, numbers = found.order.of(span)
    if digest_of_records(numbers) != found.row.records:
        raise Error(
            f"The records worked out for step {step} are not those that the run noted for it. "
            f"Its history, or the file of attempt {found.attempt.number}, is damaged."
        )
    first_numbers = blending.first_numbers(found.sizes)
    moved = _moved_paths(data, list(first_numbers))
    sources = {
        name: _reopen(found.attempt, name, moved.get(name)) for name in first_numbers or [None]
    }

    def describe(name: str | None, own: int, epoch: int) -> dict[str, Any]:
        about = sources[name].about(own) if isinstance(sources[name], Columns | ImageFolder) else {}
        return {**({"source": name} if name else {}), "record": own, "epoch": epoch, **about}

    rows = [describe(*record) for record in found.records_of([span])]
    left_out = [describe(*record) for record in _left_out_before(directory, found)]
    row = found.row
    return Records(
        step, row.epoch, row.batch, row.loss, [r["record"] for r in rows], rows, left_out
    )


def _left_out_before(directory: RunDirectory, found: PastStep) -> list[PastRecord]:
    known = recoveries.read(directory)
    made = reversed(known.made)
    gaps = (x.left_out for x in made if x.skip_steps and x.skip_steps[0] == found.row.step)
    gap = next(gaps, None)
    # A later gap may enclose this one. The step numbers have then moved.
    is_there = found.row.step in known.gaps
    return positions.records_in(gap) if gap and is_there else []


def _moved_paths(data: Sequence[str], names: list[str]) -> dict[str | None, str]:
    """The path that --data gives for each source of a mixture, or under None for a lone source."""
    moved: dict[str | None, str] = {}
    for given in data:
        name, _, path = given.partition("=") if names else (None, "", given)
        if not path or (names and name not in names):
            form = f"NAME=PATH, where NAME is one of {', '.join(names)}" if names else "a path"
            raise Refused(f"Cannot use --data {given!r}. Give {form}.")
        if name in moved:
            raise Refused("Give --data once for each source. A glob can name several files.")
        moved[name] = path
    return moved


def _reopen(attempt: Attempt, name: str | None, given: str | None) -> Any:
    """Open the data if it is still what the run read. Otherwise warn, and return None."""
    section, read = attempt.config.get("data", {}), attempt.conditions.data
    path = section.get("train")
    format = section.get("format", "auto")
    if name:
        format = (path and path[name].get("format")) or format
        path, read = path and path[name]["path"], read["sources"][name]
    if not (given or path):
        return None
    try:
        packing = section.get("packing", "windows")
        source = open_source(
            given or path,
            section.get("sequence_length"),
            packing,
            format,
            image_size=section.get("image_size"),
            recorded=read,
        )
        if how := fingerprint.difference(read, fingerprint.fingerprint(source)):
            raise Refused(f"{given or path} is not the data that this run read: {how}.")
    except (Refused, ReadFailed) as error:
        if given:
            raise
        log.warning(f"{error} Only numbers are shown; --data says where the data is now.")
        return None
    return source
