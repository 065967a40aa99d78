"""A leg is the part of an audit that one set of child processes trains."""

import json
import os
import sys
from dataclasses import asdict, dataclass

from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.tools import child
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
        # They must be new, because JAX cannot change its devices once it has started.
        scratch = Scratch(self.scratch)
        path = scratch.path / "leg.json"
        files.write(path, json.dumps(asdict(self)).encode())
        command = [sys.executable, "-m", "jaxresume.tools.audit.retrain", str(path)]
        command.append(child.free_address() if self.hosts > 1 else "")
        variables = {**os.environ, **surroundings.variables(recorded, self.hosts)}
        code = child.run_together(
            [[*command, str(host)] for host in range(self.hosts)],
            {name: value for name, value in variables.items() if value is not None},
        )
        outcomes = []
        for host in range(self.hosts):
            outcomes.append(json.loads(files.read(scratch.outcome(host)) or b"{}"))
            files.remove(scratch.outcome(host))
        for outcome in outcomes:
            if "refusal" in outcome:
                raise Refused(outcome["refusal"])
        if code or not outcomes[0]:
            raise Refused(
                f"The audit's own training ended with code {code}, so it says nothing about the "
                "run. If the task's code has failed, its traceback is above."
            )
        return Findings.from_json(outcomes[0])
