"""The checkpoints that a run has, with their scores, and which of them can go."""

import re

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.retention import Retention, Score, Stock
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Evaluation
from jaxresume.run.directory.scoring import new_score
from jaxresume.run.saving import scores
from jaxresume.storage import files

_SET_ASIDE = re.compile(r"\d+(\.\d+)?")


class KeptCheckpoints:
    """A checkpoint that is not known here is never pruned."""

    def __init__(self, attempt: Attempt, retention: Retention) -> None:
        self._attempt, self._retention = attempt, retention
        self._stock: dict[int, Stock] = {}
        self._scores: dict[int, Score] = {}
        self._frozen: dict[int, str] = {}  # the digest of each step's frozen copy

    def read(self, directory: RunDirectory, history: History) -> None:
        for step in directory.checkpoints.steps():
            try:
                saved = manifest.read(directory.checkpoints.of(step))
            except Damaged as damage:
                log.warning(f"{directory.checkpoints.of(step)} is left alone: {damage}.")
                continue
            if self._retention.keep_best and (score := scores.score_of(directory, history, saved)):
                self._scores[step] = score
                if (
                    score.metrics is None and step != self._attempt.step
                ):  # That step is evaluated next.
                    log.warning(
                        f"Checkpoint {step} may be the best and stays: its evaluation is missing "
                        "from the history."
                    )
            self._add(step, saved)

    def add(self, saved: Manifest) -> None:
        self._add(saved.step, saved)

    def _add(self, step: int, saved: Manifest) -> None:
        self._stock[step] = saved.stock
        if saved.frozen:
            self._frozen[step] = saved.frozen.digest

    def remove(self, step: int) -> None:
        del self._stock[step]
        self._frozen.pop(step, None)

    def unwanted(self) -> list[int]:
        reasons = self._retention.reasons(self._stock, self._scores)
        return [step for step in reasons if not reasons[step]]

    def unwanted_copies(self, directory: RunDirectory, digests: set[str]) -> set[str]:
        """The frozen copies in `digests` that no checkpoint refers to, not even one set aside."""
        unwanted = digests - set(self._frozen.values())
        if not unwanted:
            return unwanted
        folder, aside = directory.checkpoints, directory.damaged
        others = [folder.of(step) for step in folder.steps() if step not in self._stock]
        others += [aside / name for name in files.names(aside) if _SET_ASIDE.fullmatch(name)]
        for path in others:
            try:
                reference = manifest.read(path).frozen
            except (Damaged, Refused):
                return set()  # It may refer to any of them.
            if reference:
                unwanted.discard(reference.digest)
        return unwanted

    def add_score(self, step: int, evaluation: Evaluation) -> bool:
        """Returns whether that step's weights are among the best."""
        retention = self._retention
        if not retention.keep_best:
            return False
        if retention.best_metric not in evaluation.metrics:
            raise Refused(
                f"keep_best needs the metric {retention.best_metric!r}, but the evaluation gives "
                f"only {', '.join(evaluation.metrics)}. Set best_metric to one of those."
            )
        score = new_score(self._attempt, evaluation)
        known = [x for _, x in sorted(self._scores.items()) if x.has(retention.best_metric)]
        if known and not score.compares_with(known[-1], retention.best_metric):
            log.info("the evaluation data has changed: the best on the old data stay as well")
        newest = max(self._stock, default=0)  # A later step's save may still be in flight.
        every = {**self._scores, step: score}
        self._scores = {at: every[at] for at in every if at > newest or at in self._stock}
        return step in retention.best(self._scores)
