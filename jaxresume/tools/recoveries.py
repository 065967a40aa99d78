"""A run's recoveries, as `status` and `report` show them."""

from dataclasses import dataclass

from jaxresume import messages
from jaxresume.run.directory import positions, recoveries
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.positions import PastRecord
from jaxresume.run.directory.recoveries import Outcome, Recovery
from jaxresume.run.recovery.decisions import describe

_RECORDS_IN_THE_TEXT = 8
_SECOND_TIME = {
    "checking": "those steps are being made again",
    "machine fault": "MACHINE FAULT: the steps came out otherwise the second time",
    "not repeated": "it did not come again, where rounding may differ",
    "abandoned": "on_spike was turned off or changed before it was checked",
}


@dataclass(frozen=True)
class RecoveryReport:
    """docs/reference/spikes.md describes each field. Scripts rely on their names."""

    step: int
    cause: str
    loss: float | None
    level: float | None
    outcome: Outcome
    first_difference: int | None
    skip_steps: list[int] | None
    records: list[int] | None
    sources: list[str] | None
    text: str


def reports(directory: RunDirectory) -> list[RecoveryReport]:
    found = []
    named: set[PastRecord] = set()  # A gap may enclose an earlier one.
    for recovery in recoveries.read(directory).made:
        left_out = _left_out(recovery)
        own = left_out and [record for record in left_out if record not in named]
        named.update(own or ())
        spike = recovery.spike
        found.append(
            RecoveryReport(
                step=spike.step,
                cause=spike.cause,
                loss=spike.loss,
                level=spike.level,
                outcome=recovery.outcome,
                first_difference=recovery.first_difference,
                skip_steps=recovery.skip_steps,
                records=None if own is None else [one.record for one in own],
                sources=[one.source for one in own or () if one.source] or None,
                text=f"{describe(spike)}; {_what_followed(recovery, own)}",
            )
        )
    return found


def _left_out(recovery: Recovery) -> list[PastRecord] | None:
    """None where the records are not known."""
    if recovery.skip_steps is None:
        return []
    gap = recovery.left_out
    return positions.records_in(gap) if gap and gap.stream else None


def _what_followed(recovery: Recovery, records: list[PastRecord] | None) -> str:
    if recovery.skip_steps is None:
        since = f", from step {recovery.first_difference} on" if recovery.first_difference else ""
        return _SECOND_TIME[recovery.outcome] + since
    text = f"left out the batches of {messages.steps(*recovery.skip_steps)}"
    return f"{text}, with {positions.name(records, _RECORDS_IN_THE_TEXT)}" if records else text
