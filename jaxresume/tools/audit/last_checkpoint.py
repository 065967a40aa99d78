"""How the last checkpoint of an audit differs from the point that its steps have led to."""

from jaxresume import hosts
from jaxresume.checkpoint import digest, leaves
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.data.cursor import Cursor
from jaxresume.run.directory.attempts import Attempt
from jaxresume.run.resume import drift
from jaxresume.tools.audit import differences
from jaxresume.tools.audit.training import Point

# A checkpoint's totals are sums over the history's rows.
_TOTALS = ("epoch", "epoch_loss", "epoch_weight", "skipped", "skipped_in_a_row")


def other_leaves(point: Point, saved: Manifest) -> list[str]:
    """The leaves whose digests are not those in the checkpoint's manifest.

    The checkpoint's bytes were checked against the manifest before. All hosts call this together.
    """
    begun = {name: digest.begin(leaf) for name, leaf in leaves.named(point.state).items()}
    made = {name: finish().text for name, finish in begun.items()}
    own = [name for name in {**saved.digests, **made} if saved.digests.get(name) != made.get(name)]
    everyone = hosts.gather("the leaves that differ", own)
    return list(dict.fromkeys(name for names in everyone for name in names))


def other_facts(
    point: Point, attempt: Attempt, saved: Manifest, stored: Cursor, may_skip: bool
) -> str:
    """How the checkpoint's settings, cursor or totals differ. Empty if they are the same."""
    name, sides = f"Checkpoint {saved.step}", (saved.run.conditions, attempt.conditions)
    if changes := drift.changes(*({**x.settings, **x.stream, **x.data} for x in sides)):
        keys = differences.listed(change.key for change in changes)
        return f"{name} was made with other settings or data than this run: {keys}."
    if how := differences.of_places(point.cursor, stored, may_skip):
        return f"{name} is at another place in the data. {how}"
    totals = ({key: getattr(x, key) for key in _TOTALS} for x in (saved.run.totals, point.totals))
    if how := differences.of_values(*totals):
        return f"{name} has other running totals. {how}"
    return ""
