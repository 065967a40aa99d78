"""Repair a damaged frozen copy from the initial state, if that state has the same bits."""

from collections.abc import Callable

from jaxresume import hosts
from jaxresume.checkpoint import frozen, leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Frozen
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.saving.frozen import begin_copy, digests_of, texts
from jaxresume.storage.lock import Lock


class Repairer:
    """Every host calls `repair` together. `make_state` gives the state of a new run."""

    def __init__(
        self, directory: RunDirectory, make_state: Callable[[], Tree], lock: Lock | None
    ) -> None:
        self._folder, self._make_state, self._lock = directory.frozen, make_state, lock
        self._repaired: set[str] = set()

    def repair(self, step: int, copy: Frozen, damage: str) -> None:
        """Refuses, with nothing changed, if the initial state does not have those leaves."""
        if copy.digest in self._repaired:
            raise ReadFailed(
                f"The frozen copy was just written again and checked, but {damage}. No "
                "checkpoint was set aside. Check the storage, and run the same command again."
            )
        log.warning(
            f"Checkpoint {step} cannot be restored: {damage}. Making the initial state, to see "
            "whether it has the same frozen leaves."
        )
        try:
            state = self._make_state()
        except Refused as error:
            why = f"The initial state might repair it, but could not be made: {error}"
            raise self._refusal(step, copy, damage, why) from error
        named = leaves.named(state)
        digests = texts(digests_of({name: named[name] for name in copy.leaves if name in named}))
        same = frozen.digest_of(digests) == copy.digest
        if not all(hosts.gather("whether the initial state repairs the frozen copy", same)):
            why = "The initial state has other values in those leaves, so it cannot repair them."
            raise self._refusal(step, copy, damage, why)
        finish = begin_copy(self._folder, state, digests, self._check_lock)
        hosts.together("repair the frozen copy", finish)
        self._repaired.add(copy.digest)
        log.warning(f"The frozen copy {self._folder.of(copy.digest)} is repaired.")

    def _check_lock(self) -> None:
        assert self._lock  # Only host 0 asks, and it has locked a run that has checkpoints.
        self._lock.check()

    def _refusal(self, step: int, copy: Frozen, damage: str, why: str) -> Refused:
        return Refused(
            f"Checkpoint {step} cannot be restored: {damage}. {why}\nNothing was changed, and no "
            f"checkpoint was set aside. Put {self._folder.of(copy.digest)} back from a backup or "
            "a fork. Or run again with the init_from that gave the run these weights, which "
            "writes that folder again."
        )
