"""Whether checkpoints are what was written, as far as can be told."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import contents, locate, read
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


def verify(path: PathLike, step: StepChoice | None = None) -> Verification:
    """Read every array of `step`, or of all steps. A read that fails raises: it is no damage."""
    verdicts = despite_pruning(lambda: _all(path) if step is None else [_one(choose(path, step))])
    return Verification(not any(verdict.problems for verdict in verdicts), verdicts)


def _all(path: PathLike) -> list[Verdict]:
    verdicts = []
    for step in locate.steps(path).values():
        try:
            verdicts.append(_one(step))
        except Pruned:
            log.info(f"{step} was pruned meanwhile, and is left out.")
    return verdicts or [_one(choose(path))]


def _one(step: Path) -> Verdict:
    problems: list[Problem] = []

    @contextlib.contextmanager
    def noting(leaf: str | None = None) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            if locate.is_gone(step):
                raise
            if (problem := Problem(leaf, str(damage))) not in problems:
                problems.append(problem)

    with reading(step):
        ours, count = locate.is_ours(step), 0
        if ours:
            with noting():
                # A resume goes by the folder's name, and would set the step aside.
                in_run = step.name.isdecimal() and locate.run_of(step)
                read.check(step, int(step.name) if in_run else None)
        with noting():
            found = contents.read(step)
            count = len(found.layout.arrays) + len(found.unreadable)
            for name, what in found.unreadable.items():
                with noting(name):
                    raise Damaged(what)
            for name in found.layout.arrays:
                with noting(name):
                    for _ in found.pieces(name):
                        pass
    return Verdict(str(step), "digests" if ours else "readable", count, problems)
