"""Turn an audit's findings into its verdict. A pure function."""

from dataclasses import dataclass, field, replace

from jaxresume.errors import Refused
from jaxresume.tools.audit.differences import Difference, Findings, What

_UNSEEN = "No batch of these steps is affected."
_CAUSES: dict[What, str] = {
    "batch": "The data or a transform has changed, or it does not give the same bytes each time.",
    "evaluation": (
        "Every step and the last checkpoint are the same. So the evaluation's data or code has "
        "changed since, or the history has. data.eval=null leaves the evaluations out."
    ),
}
_SAME_END = (
    "Yet the steps lead to the last checkpoint's state. So the weights are right. Either the "
    "history has been changed, or code that only reports a value has."
)
_OTHER_NUMBERS = (
    "The batch is the same. So the task's code has changed, the step is not deterministic, the "
    "first checkpoint is not this run's, or the machine made an error at or just before this step."
)


@dataclass(frozen=True)
class Audit:
    """The verdict. `step`, `what` and `detail` describe the first difference, if there is one."""

    passed: bool
    from_step: int
    to_step: int
    attempts: list[int]  # those that made the steps
    evaluations: int = 0  # how many were made again, with the same result
    step: int | None = None
    what: What | None = None
    detail: str | None = None
    leaves: list[str] = field(default_factory=list)  # of checkpoint `to_step` that are wrong
    notes: list[str] = field(default_factory=list)


def judged(verdict: Audit, found: Findings) -> Audit:
    """Raises `Refused` for a difference that may be due to this machine."""
    verdict = replace(
        verdict, evaluations=found.evaluations, leaves=found.leaves, notes=found.notes
    )
    difference = found.difference
    if found.changed_data:
        how = f"{found.changed_data} {difference.detail if difference else _UNSEEN}".strip()
        step = difference.step if difference else None
        return replace(verdict, step=step, what="data", detail=how)
    if difference and difference.doubt:
        raise Refused(
            f"Steps {verdict.from_step + 1} to {verdict.to_step} cannot be audited here, and "
            f"nothing is proven for or against the run. Step {difference.step} differs in its "
            f"{difference.what}. {difference.detail} But equal bits cannot be expected. "
            f"{difference.doubt}"
        )
    if difference is None and found.evaluation and found.doubt:
        note = (
            f"The evaluations from step {found.evaluation.step} on are not proven. "
            f"{found.evaluation.detail} {found.doubt}"
        )
        return replace(verdict, passed=True, notes=[*found.notes, note])
    if (difference := difference or found.evaluation) is None:
        return replace(verdict, passed=True)
    detail = f"{difference.detail} {_cause(difference, found)}".strip()
    return replace(verdict, step=difference.step, what=difference.what, detail=detail)


def _cause(difference: Difference, found: Findings) -> str:
    is_of_a_step = difference.what in ("records", "batch", "loss", "metrics")
    if is_of_a_step and not (found.leaves or found.is_over):
        return _SAME_END
    if found.changed_defaults and (is_of_a_step or difference.what == "task"):
        return f"These arguments are not the run's: {found.changed_defaults}."
    if difference.what in ("loss", "metrics"):
        return _OTHER_NUMBERS
    return _CAUSES.get(difference.what, "")
