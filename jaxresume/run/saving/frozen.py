"""The leaves that a run stores once, and the check before each save that they are still the same.

Every host calls these functions together, on the loop's thread.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxresume import hosts, messages
from jaxresume.checkpoint import digest, frozen, leaves, manifest
from jaxresume.checkpoint.digest import Digest
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Frozen, Leaf, Manifest
from jaxresume.checkpoint.reading import contents
from jaxresume.checkpoint.write import Write
from jaxresume.errors import Refused, SaveFailed, suggest
from jaxresume.messages import log
from jaxresume.storage import files


def select(state: Tree, subtrees: Sequence[str]) -> list[str]:
    """The leaves in `subtrees` that are worth storing apart. Numbers and keys stay in each step."""
    named, wanted = leaves.named(state), set(subtrees)
    known = {above for name in [*named, *leaves.not_data(state)] for above in _and_above(name)}
    if unknown := sorted(wanted - known):
        depth = unknown[0].count("/")
        choices = {name for name in known if name.count("/") == depth} or named
        raise Refused(
            f"frozen names {unknown[0]!r}, which is not in the state. "
            f"{suggest(unknown[0], choices)}"
        )
    held = {name: leaf for name, leaf in named.items() if np.size(leaf)}
    chosen = [name for name in held if not wanted.isdisjoint(_and_above(name))]
    if len(chosen) == len(held):
        raise Refused("frozen names the whole state. Leave out the leaves that the step changes.")
    return [name for name in chosen if _is_plain_array(held[name])]


def digests_of(values: Mapping[str, object]) -> dict[str, Digest]:
    begun = {name: digest.begin(leaf) for name, leaf in values.items()}
    return {name: finish() for name, finish in begun.items()}


def texts(digests: Mapping[str, Digest]) -> dict[str, str]:
    return {name: value.text for name, value in digests.items()}


def begin_copy(
    folder: Folder, state: Tree, digests: Mapping[str, str], check_lock: Callable[[], None]
) -> Callable[[], None]:
    """Bring the leaves that `digests` names to the host. Then the state may be donated.

    Any thread may call the result, which waits for the files, checks them and commits the copy.
    """
    name, began = frozen.digest_of(digests), time.monotonic()

    def prepare() -> None:
        if hosts.is_first():
            check_lock()
            files.make_folder(folder.path)
            if name in folder.digests():
                place = folder.set_aside(name, folder.path / "damaged")
                log.warning(f"What was left of the frozen copy is set aside as {place}.")
            folder.begin(name)

    write = Write(folder.draft(name), 0, {"frozen": name}, prepare)
    # A snapshot on the devices would double the memory of a run that is nearly all frozen.
    write.begin(_keeping(state, lambda leaf: leaf in digests), may_snapshot=False)

    def finish() -> None:
        write.wait()
        if not hosts.is_first():
            return
        # All of it is read back, since a wrong byte here would spoil every checkpoint.
        facts = RunFacts(reasons=["frozen"], time=time.time())
        described = write.checked_manifest(facts, read_back="all")
        if described.digests != digests:
            raise SaveFailed("The frozen leaves changed while they were being saved.")
        check_lock()
        folder.commit(described, name)
        size, seconds = messages.size(described.bytes), time.monotonic() - began
        log.info(f"saved the frozen leaves, once for all steps: {size} in {seconds:.2f}s")

    return finish


@dataclass(frozen=True)
class FrozenPart:
    """What one step's manifest says about the leaves that are stored in the frozen copy."""

    reference: Frozen
    order: list[str]  # of all the state's leaves
    leaves: dict[str, Leaf]
    digests: dict[str, Digest]

    def taken_from(self, state: Tree) -> Tree:
        return _keeping(state, lambda name: name not in self.leaves)

    def added_to(self, own: Manifest) -> Manifest:
        described, digests = own.leaves | self.leaves, own.digests | texts(self.digests)
        not_finite = {*own.not_finite, *(n for n, x in self.digests.items() if not x.finite)}
        return replace(
            own,
            leaves={name: described[name] for name in self.order},
            digests={name: digests[name] for name in self.order},
            not_finite=[name for name in self.order if name in not_finite],
            frozen=self.reference,
        )


class FrozenLeaves:
    """Keeps the frozen copy up to date during one attempt.

    `restored` is the checkpoint that the attempt began from. Restoring it has verified its copy.
    """

    def __init__(
        self,
        folder: Folder,
        names: Sequence[str],
        restored: Manifest | None,
        check_lock: Callable[[], None],
    ) -> None:
        self._folder, self._names, self._check_lock = folder, names, check_lock
        self._in_copy: dict[str, str] = {}  # each leaf's digest
        self._at_last_check: dict[str, str] = {}
        self._has_warned = False
        before = restored.frozen if restored else None
        self._verified = before.digest if before and not before.changed else None

    def are_in(self, state: Tree) -> bool:
        """Whether every host's state has all the frozen leaves."""
        # Before the loop, the caller may have donated the state and not yet replaced it.
        named = leaves.named(state)
        there = all(name in named and not leaves.is_deleted(named[name]) for name in self._names)
        return all(hosts.gather("whether the frozen leaves are there", there))

    def check(self, state: Tree) -> tuple[FrozenPart, Callable[[], None] | None]:
        """Compare the leaves' digests with those of the stored copy. This waits for the devices.

        If there is no undamaged copy, this starts to write one, and also returns a function that
        finishes it. That function must have returned before the step is saved.
        """
        named = leaves.named(state)
        digests = digests_of({name: named[name] for name in self._names})
        now = texts(digests)
        self._in_copy = self._in_copy or now
        changed = self._changed(now)
        # Leaves that changed once and have stayed the same since then get a new frozen copy.
        if changed and (self._have_settled(now) or not self._copy_is_sound()):
            self._in_copy, changed = now, set()
        finish = None
        if not changed and not self._copy_is_sound():
            finish = begin_copy(self._folder, state, now, self._check_lock)
        self._at_last_check, self._verified = now, frozen.digest_of(self._in_copy)
        same = [name for name in self._names if name not in changed]
        part = FrozenPart(
            Frozen(self._verified, list(self._names), sorted(changed)),
            list(named),
            {name: leaves.describe(name, named[name]) for name in same},
            {name: digests[name] for name in same},
        )
        return part, finish

    def _changed(self, now: Mapping[str, str]) -> set[str]:
        own = [name for name, text in now.items() if text != self._in_copy[name]]
        changed = {name for names in hosts.gather("changed frozen leaves", own) for name in names}
        if changed and not self._has_warned:
            self._has_warned = True
            more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            log.warning(
                f"A leaf that is named in `frozen` has changed: {min(changed)}{more}. Checkpoints "
                "hold the new values, so nothing is lost. If the leaf should not change, check "
                "your step. For example, weight decay changes a weight that has no gradient."
            )
        return changed

    def _have_settled(self, now: Mapping[str, str]) -> bool:
        return all(
            hosts.gather("whether the frozen leaves have settled", now == self._at_last_check)
        )

    def _copy_is_sound(self) -> bool:
        return hosts.on_first("check the frozen copy", self._check_copy)

    def _check_copy(self) -> bool:
        """Whether the copy is undamaged. A copy that is new to this attempt is read completely."""
        name = frozen.digest_of(self._in_copy)
        path = self._folder.of(name)
        try:
            if name not in self._folder.digests():
                if name == self._verified:
                    raise Damaged("it is missing")
                return False
            if name == self._verified:
                # Only list the files. In a bucket, reading the small files of many hosts is slow.
                manifest.check_files(path, manifest.read(path), hashes=False)
            else:
                found = contents.of_copy(path, name)
                found.check_values(found.layout.arrays)
        except Damaged as damage:
            log.warning(f"The frozen copy {path} is damaged: {damage}. Writing it again.")
            return False
        return True


def _keeping(state: Tree, keep: Callable[[str], bool]) -> Tree:
    return leaves.map_named(lambda name, leaf: leaf if keep(name) else None, state)


def _and_above(name: str) -> Collection[str]:
    """Of `a/b/c`: a, a/b and a/b/c."""
    keys = name.split("/")
    return ["/".join(keys[: depth + 1]) for depth in range(len(keys))]


def _is_plain_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and not leaves.is_key(leaf)
