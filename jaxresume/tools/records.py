"""Which records made the batch of a step."""

from dataclasses import dataclass
from typing import Any

from jaxresume.data import fingerprint
from jaxresume.data.cursor import Span
from jaxresume.data.files import open_source
from jaxresume.data.order import Order, digest_of_records
from jaxresume.errors import Error, ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.attempts import Attempt, RunDirectory
from jaxresume.storage.files import PathLike
from jaxresume.tools import past


@dataclass(frozen=True)
class Records:
    step: int
    epoch: int
    batch: str
    loss: float | None
    records: list[int]  # in the batch's order, padding left out
    rows: list[dict[str, Any]]  # for each of those: its number, its epoch, its text if it has one


def records(run: PathLike, step: int, data: str | None = None) -> Records:
    """`data` says where the training data is now, if it has moved. No task's code is run."""
    directory = RunDirectory.existing(run)
    found = past.find(directory, step)
    if found is None:
        last = past.last_step(directory)
        has = f"steps 1 to {last}" if last else "no steps yet"
        raise Refused(f"There is no step {step} in the history of {directory.path}: it has {has}.")
    span = Span(found.start, found.batching.after_batch(found.start))
    epochs, numbers = Order(found.sampler, found.batching).of(span)
    if digest_of_records(numbers) != found.row["records"]:
        raise Error(
            f"The records worked out for step {step} are not those that the run noted for it. "
            f"Its history, or the file of attempt {found.attempt.number}, is damaged."
        )
    source = _reopen(found.attempt, data)
    real = list(zip(epochs.tolist(), numbers.tolist(), strict=True))[: span.examples]
    rows = [
        {"record": number, "epoch": epoch, **(source.about(number) if source else {})}
        for epoch, number in real
    ]
    row = found.row
    return Records(step, row["epoch"], row["batch"], row["loss"], [n for _, n in real], rows)


def _reopen(attempt: Attempt, given: str | None) -> Any:
    """The data, if it still is what the run read. Without it there are still the numbers."""
    section = attempt.config.get("data", {})
    if not (named := given or section.get("train")):
        return None
    try:
        source = open_source(named, section.get("sequence_length"))
        if how := fingerprint.difference(attempt.conditions.data, fingerprint.fingerprint(source)):
            raise Refused(f"{source.name} is not the data that this run read: {how}.")
    except (Refused, ReadFailed) as error:
        if given:
            raise
        log.warning(f"{error} Only numbers are shown; --data says where the data is now.")
        return None
    return source
