"""Check checkpoints for damage."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from jaxresume.checkpoint import frozen
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import contents, locate, read
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.messages import log
from jaxresume.run.checkpoints import Pruned, StepChoice, choose, despite_pruning, reading
from jaxresume.storage.files import Path, PathLike


@dataclass(frozen=True)
class Problem:
    leaf: str | None
    what: str


@dataclass(frozen=True)
class Verdict:
    path: str
    # Stock Orbax stores no digests, and reads a flipped bit back without complaint.
    checked: Literal["digests", "readable"]
    leaves: int
    problems: list[Problem]


@dataclass(frozen=True)
class Verification:
    ok: bool
    checkpoints: list[Verdict]
    frozen: list[Verdict] = field(default_factory=list)  # the checkpoints' frozen copies


def verify(path: PathLike, step: StepChoice | None = None) -> Verification:
    """Read every array of `step`, or of all steps, and report the damage.

    A frozen copy is read once, however many of the steps refer to it. A storage error is not
    damage, so it is raised as `ReadFailed`.
    """

    def attempt() -> Verification:
        copies: dict[Path, Verdict] = {}
        verdicts = _all(path, copies) if step is None else [_one(choose(path, step), copies)]
        is_sound = not any(verdict.problems for verdict in [*verdicts, *copies.values()])
        return Verification(is_sound, verdicts, list(copies.values()))

    return despite_pruning(attempt)


class _Findings:
    """Collects the damage in a step or its frozen copy, unless the step has been pruned."""

    def __init__(self, step: Path) -> None:
        self._step = step
        self.problems: list[Problem] = []

    @contextlib.contextmanager
    def noting(self, leaf: str | None = None) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            if locate.is_gone(self._step):
                raise
            if (problem := Problem(leaf, str(damage))) not in self.problems:
                self.problems.append(problem)

    def check_leaves(self, found: Contents) -> int:
        """Read the leaves that are not frozen. Returns the number of all leaves."""
        for name, what in found.unreadable.items():
            with self.noting(name):
                raise Damaged(what)
        for name in found.layout.arrays:
            if name not in found.frozen_leaves:
                with self.noting(name):
                    found.check_values([name])
        return len(found.layout.arrays) + len(found.unreadable)


def _all(path: PathLike, copies: dict[Path, Verdict]) -> list[Verdict]:
    verdicts = []
    for step in locate.steps(path).values():
        try:
            verdicts.append(_one(step, copies))
        except Pruned:
            log.info(f"{step} was pruned while it was being read, so it is left out.")
    return verdicts or [_one(choose(path), copies)]


def _one(step: Path, copies: dict[Path, Verdict]) -> Verdict:
    """Verify one step. The verdict on its frozen copy is added to `copies`, if it is new."""
    findings = _Findings(step)
    with reading(step):
        ours, count = locate.is_ours(step), 0
        if ours:
            with findings.noting():
                # A resume rejects a step whose number differs from its folder's name.
                in_run = step.name.isdecimal() and locate.run_of(step)
                read.check(step, int(step.name) if in_run else None)
        with findings.noting():
            found = contents.without_frozen_values(step)
            count = findings.check_leaves(found)
            if found.manifest and found.manifest.frozen:
                _require_sound_copy(step, found.manifest.frozen.digest, copies)
    return Verdict(str(step), "digests" if ours else "readable", count, findings.problems)


def _require_sound_copy(step: Path, digest: str, copies: dict[Path, Verdict]) -> None:
    try:
        path = frozen.find(step, digest)
    except Damaged as missing:
        raise Damaged(f"{missing}. {frozen.way_out(step)}") from missing
    if path not in copies:
        findings, count = _Findings(step), 0
        with findings.noting():
            frozen.require_digest(read.check(path), digest)
        with findings.noting():
            count = findings.check_leaves(contents.read(path))
        copies[path] = Verdict(str(path), "digests", count, findings.problems)
    if copies[path].problems:
        raise Damaged(f"its frozen copy {path} is damaged. {frozen.way_out(step)}")
