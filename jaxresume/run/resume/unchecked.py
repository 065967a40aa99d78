"""Check a pipeline's resume when the checkpoint has no digest of the next batch."""

from jaxresume import hosts
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.datasets.pipeline import PipelineLoader
from jaxresume.run.directory.history import History
from jaxresume.run.resume import drift
from jaxresume.run.resume.plan import Launch


def check_for_a_restart(
    digest: str, step: int, loader: PipelineLoader, history: History, launch: Launch
) -> None:
    """Refuse if there are two signs that the pipeline has started over. Otherwise warn."""
    # One sign alone proves nothing: data may repeat, and a pipeline may apply its state later.
    first = hosts.on_first("read the first step", lambda: getattr(history.row(1), "batch", None))
    signs = {
        "its first batch now is the run's very first batch": digest == first,
        "the state that it reports is not the one that it was given": loader.reports_other_state(),
    }
    seen = " and ".join(sign for sign, holds in signs.items() if holds)
    if all(signs.values()) and not launch.transform_may_change:
        raise Refused(
            f"The pipeline has started over instead of going on after step {step}: {seen}. Fix "
            "its set_state or load_state_dict, or go on with the batches as they come by adding "
            f"--allow-change {drift.TRANSFORM} (in Python: allow_change=[...])."
        )
    log.warning(
        f"This resume is not checked: when step {step} was saved, the pipeline's next batch was "
        "late or had failed, so there is none to compare with. "
        + (f"The pipeline may not have resumed: {seen}. " if seen else "")
        + "`jaxresume drill` tests whether a task's pipeline resumes exactly."
    )
