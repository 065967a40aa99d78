"""A leg is the part of an audit that one set of child processes trains."""

import os
from dataclasses import asdict, dataclass

from jaxresume.errors import Refused
from jaxresume.storage.documents import Document
from jaxresume.tools import local_hosts
from jaxresume.tools.audit import surroundings
from jaxresume.tools.audit.differences import Findings
from jaxresume.tools.audit.route import Scratch


@dataclass(frozen=True)
class Segment:
    """The steps of one attempt that a leg is to run again, and what it needs for them."""

    attempt: int
    first: int
    last: int
    config: Document
    working_directory: str
    left_out: int  # batches that a recovery passed over before the first step


@dataclass(frozen=True)
class Leg:
    run: str
    scratch: str
    segments: list[Segment]
    hosts: int
    end: int  # the last step of the whole audit
    evaluates: bool
    findings: Findings

    @classmethod
    def from_json(cls, stored: Document) -> "Leg":
        segments = [Segment(**segment) for segment in stored["segments"]]
        parts: Document = {
            "segments": segments,
            "findings": Findings.from_json(stored["findings"]),
        }
        return cls(**stored | parts)

    def make(self, recorded: Document) -> Findings:
        """Train this leg in new processes, with the `recorded` environment."""
        variables = {**os.environ, **surroundings.variables(recorded, self.hosts)}
        try:
            found = local_hosts.run(
                "jaxresume.tools.audit.retrain",
                asdict(self),
                self.hosts,
                Scratch(self.scratch).path,
                {name: value for name, value in variables.items() if value is not None},
            )
        except local_hosts.Crashed as crash:
            raise Refused(
                f"The audit's own training ended with code {crash.code}, so it says nothing about "
                "the run. If the task's code has failed, its traceback is above."
            ) from None
        return Findings.from_json(found)
