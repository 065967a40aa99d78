"""Decide from two records of the step whether its code has changed, and warn or refuse."""

from collections.abc import Iterable, Sequence

from jaxresume import peers
from jaxresume.checkpoint.facts import ConsentedChange
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.step_record import CodeCheck, Computation, StepRecord
from jaxresume.run.resume import drift, jaxpr_digest, strictness
from jaxresume.run.resume.drift import Change
from jaxresume.run.resume.environment import TRACING_OPTIONS
from jaxresume.run.resume.plan import Launch, SavedRun
from jaxresume.storage.documents import Document

# With another of these, the same code may give another trace.
_LIBRARIES = (
    "jaxresume",
    "jax",
    "flax",
    "optax",
    "tokamax",
    "device",
    "matmul precision",
    *TRACING_OPTIONS,
)
# With another of these, an array that is computed beforehand may be rounded differently.
_ROUNDING = ("processor", "cores", "numpy", "jaxlib")
_DEVICES = ("devices", "hosts", "mesh")
# Code that uses these is traced for one device's share of the arrays.
_PER_DEVICE = {"shard_map", "xla_pmap"}
_MOST_OPERATIONS = 4
_METRICS_COUNT = "Adding or changing a metric also counts as a change of the code."


def other_libraries(before: Document, now: Document) -> list[str]:
    return _other(_LIBRARIES, before, now)


def compare(
    before: StepRecord,
    now: StepRecord,
    environment_before: Document,
    environment_now: Document,
    settings: Sequence[str],
) -> CodeCheck:
    """The verdict. `settings` are the changed settings that the code depends on.

    A difference counts as a change of the code only if nothing else can have caused it.
    """
    if before.whole == now.whole or before.digests == now.digests:
        return CodeCheck("same")
    environments = environment_before, environment_now
    causes = [*settings, *other_libraries(*environments)]
    causes += _other(now.traced_with, before.traced_with, now.traced_with)
    if before.batch != now.batch:
        causes.append("the batch's shape")
    if _only_arrays_differ(before, now):
        causes += _other(_ROUNDING, *environments)
    devices = _other(_DEVICES, *environments)
    if devices and _PER_DEVICE & _operations(*before.parts.values(), *now.parts.values()):
        causes.append("the mesh of its shard_map")
    if causes:
        return CodeCheck("not compared", f"its trace depends on {', '.join(causes)}, now different")
    found = [
        f"{name} {_how(before.parts.get(name), now.parts.get(name))}"
        for name in sorted({*before.parts, *now.parts})
        if before.digests.get(name) != now.digests.get(name)
    ]
    doubt = ", by an edit or because it reads the number of devices" if devices else ""
    return CodeCheck("changed", "; ".join(found) + doubt)


def as_change(before: StepRecord, now: StepRecord) -> Change:
    """The change of the code, in the form in which `--allow-change` records it."""
    return Change(drift.CODE, *(jaxpr_digest.of_value(x.digests) for x in (before, now)))


def decide(
    check: CodeCheck,
    change: Change,
    saved: SavedRun,
    changes: list[ConsentedChange],
    launch: Launch,
) -> tuple[CodeCheck, list[ConsentedChange]]:
    """The verdict and the consented changes, once consent is counted. Warns, or refuses."""
    # Consent that the checkpoint already knows of was for an earlier change.
    since = [x for x in changes[len(saved.facts.changes) :] if x["key"] == drift.CODE]
    if check.verdict != "changed":
        if check.verdict == "same" and since and not drift.was_consented(change, since):
            back = Change(drift.CODE, since[-1]["now"], change.now)
            return check, [*changes, back.consented_at(saved.step)]
        return check, changes
    consented = CodeCheck("changed with consent", check.detail)
    if drift.was_consented(change, since):
        return consented, changes
    if drift.covers(launch.allow_change, drift.CODE):
        return consented, [*changes, change.consented_at(saved.step)]
    finding = f"The step's code has changed since step {saved.step}: {check.detail}."
    strictness.refuse_if_strict(finding, drift.CODE, launch, on_all_hosts=True, note=_METRICS_COUNT)
    log.warning(
        f"THIS RESUME IS NOT EXACT. {finding} The run goes on with the new code; train.strict "
        f"(in Python: strict=True) would refuse it. {_METRICS_COUNT}"
    )
    return check, changes


def require_same_on_all_hosts(records: Sequence[StepRecord], environment: Document) -> None:
    """Refuse hosts whose code differs. `environment` has a list wherever the hosts differ."""

    def hosts_differ_in(keys: Iterable[str]) -> bool:
        return any(isinstance(environment.get(key), list) for key in keys)

    first = records[0]
    for host, theirs in enumerate(records):
        if first.whole == theirs.whole or first.digests == theirs.digests:
            continue
        if hosts_differ_in(_LIBRARIES) or (
            hosts_differ_in(_ROUNDING) and _only_arrays_differ(first, theirs)
        ):
            continue
        names = {name for name, _ in first.digests.items() ^ theirs.digests.items()}
        error = Refused(
            f"The hosts run different code: {' and '.join(sorted(names))} on host {host} is not "
            "what it is on host 0. Give every host the same files. An array that the step closes "
            "over must be the same on all of them too."
        )
        peers.mark_shared(error)
        raise error


def _other(keys: Iterable[str], before: Document, now: Document) -> list[str]:
    return [key for key in keys if before.get(key) != now.get(key)]


def _only_arrays_differ(one: StepRecord, other: StepRecord) -> bool:
    bare = [{name: x.without_arrays for name, x in each.parts.items()} for each in (one, other)]
    return bare[0] == bare[1]


def _operations(*parts: Computation) -> set[str]:
    return {name for part in parts for name in part.operations.split()}


def _how(before: Computation | None, now: Computation | None) -> str:
    if before is None or now is None:
        return "is gone" if before else "is new"
    if before.without_arrays == now.without_arrays:
        return "closes over an array with other values"
    old, new = _operations(before), _operations(now)
    notes = [
        f"{word}: {', '.join(sorted(names)[:_MOST_OPERATIONS])}"
        + ", ..." * (len(names) > _MOST_OPERATIONS)
        for word, names in (("new operations", new - old), ("gone", old - new))
        if names
    ]
    return "computes something else" + (f" ({'; '.join(notes)})" if notes else "")
