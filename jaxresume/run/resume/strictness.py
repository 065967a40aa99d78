"""When a resume is found not to be exact: warn, or in a strict run refuse."""

from jaxresume import dry_run, hosts, peers
from jaxresume.data.pipelines import kinds
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.datasets.protocol import Dataset
from jaxresume.run.resume import drift
from jaxresume.run.resume.plan import Launch


def refuse_if_strict(
    finding: str, key: str, launch: Launch, *, on_all_hosts: bool, note: str = ""
) -> None:
    """Refuse a strict run, unless `allow_change` covers `key`.

    `on_all_hosts` says whether every host has this finding. `note` ends the message.
    """
    if not launch.settings.strict or drift.covers(launch.allow_change, key):
        return
    error = Refused(
        f"{finding} This run is strict, so it does not go on. Remove the cause, or accept it by "
        f"adding --allow-change {key} (in Python: allow_change=[...]). {note}".rstrip()
    )
    if on_all_hosts:
        peers.mark_shared(error)
    raise error


def warn_of_another_batch(finding: str, launch: Launch) -> None:
    """For the first batch, where another processor or NumPy may explain it."""
    if (check := dry_run.current()) and not check.machines.is_this_one:
        check.leave_out("the first batch: it differs here, but this processor or NumPy may be why")
        return
    refuse_if_strict(finding, drift.TRANSFORM, launch, on_all_hosts=True)
    log.warning(finding)


def require_resumable(dataset: Dataset, launch: Launch) -> None:
    """Refuse a strict run whose pipeline is known not to resume exactly."""
    # A new run is refused too. Otherwise the user would find out only after the first stop.
    if launch.settings.strict and isinstance(dataset, PipelineDataset):
        for flaw in filter(None, hosts.gather("known flaws", kinds.known_flaw(dataset.pipeline))):
            finding = f"This pipeline is known not to resume exactly. {flaw}"
            refuse_if_strict(finding, drift.TRANSFORM, launch, on_all_hosts=True)
