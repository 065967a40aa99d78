"""`init_from` for a checkpoint that stock Orbax or Flax wrote.

Programs nest their weights in many ways: bare, under `params`, in a `TrainState`, or in an
`nnx.State`, which puts each under `value`. So the first job is to find the state's leaves.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume import dry_run
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import entries, shards
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.entries import Entry
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.resume import plan

Name = tuple[str, ...]

# Weights are looked for only below keys like these. An optimizer's moments have their shapes too.
_WRAPPERS = {"params", "model", "weights", "variables", "state", "train_state", "target", "default"}
# The levels that NNX's variables and Linen's partitioned ones add.
_BOXES = ("value", "raw_value")
_STATISTICS = "model_state"


@dataclass(frozen=True)
class _Match:
    """One way to find the state's leaves in the checkpoint."""

    sources: dict[Name, Name]  # for each leaf that was found, its name there
    problems: list[str]


def read(found: Contents, state: Tree) -> Tree:
    """`state` with the checkpoint's values. Floating-point leaves are cast to the state's types."""
    wanted = {_unboxed(name): leaf for name, leaf in leaves.named(state).items()}
    names = {_unboxed(name): name for name in found.layout.arrays}
    stored = {key: found.layout.arrays[name] for key, name in names.items()}
    sources = _best_match(str(found.path), wanted, stored).sources
    if kept := ["/".join(name) for name in wanted if name not in sources]:
        log.warning(f"{found.path} lacks these, so they keep their values:{plan.listed(kept)}")
    dry_run.stop_before_weights()

    def load(name: str, leaf: object) -> object:
        source = sources.get(_unboxed(name)) if leaves.is_data(leaf) else None
        return leaf if source is None else _load(found, names[source], leaf)

    with jax.set_mesh(None):  # The caller's mesh would refuse arrays that lie on other devices.
        return leaves.map_named(load, state)


def _unboxed(name: str) -> Name:
    keys = name.split("/")
    while keys and keys[-1] in _BOXES:
        keys.pop()
    return tuple(keys)


def _best_match(path: str, wanted: Mapping[Name, object], stored: Mapping[Name, Entry]) -> _Match:
    tops = {name[:1] for name in wanted}
    main = tops - {(_STATISTICS,)}
    allowed = _WRAPPERS.union(*tops)
    roots = {name[:n] for name in stored for n in range(len(name) + 1) if {*name[:n]} <= allowed}
    matches = []
    for root in sorted(roots, key=lambda root: (len(root), root)):
        matches.append(_as_it_is(root, wanted, stored))
        if len(main) == 1:
            matches.append(_without_top(root, min(main), wanted, stored))
    sound = [match for match in matches if not match.problems]
    choose = f"Write out the part that you mean: jaxresume restore {path} --only KEY --out DIR"
    if not sound:
        nearest = max(matches, key=lambda match: (len(match.sources), -len(match.problems)))
        way_out = "" if nearest.sources else f"\nDo the weights lie deeper in it? {choose}"
        if len(main) > 1:
            way_out += "\nTo take only some keys of a dict state from it, set init_only."
        way_out += f"\n`jaxresume inspect {path}` lists the names in it."
        raise Refused(
            f"init_from {path} does not fit this model:{plan.listed(nearest.problems)}{way_out}"
        )
    first = max(sound, key=lambda match: len(match.sources))
    for other in sound:
        if not other.sources.items() <= first.sources.items():
            places = " and ".join("/".join(min(x.sources.values())) for x in (first, other))
            raise Refused(f"init_from {path} has the weights twice, as in {places}. {choose}")
    return first


def _as_it_is(root: Name, wanted: Mapping[Name, object], stored: Mapping[Name, Entry]) -> _Match:
    """The state's own keys lie below `root`, and other keys may lie beside them."""
    sources = {name: root + name for name in wanted}
    return _checked(sources, {root + name[:1] for name in wanted}, wanted, stored)


def _without_top(
    root: Name, top: Name, wanted: Mapping[Name, object], stored: Mapping[Name, Entry]
) -> _Match:
    """`root` holds what the state has under `top`, as a bare tree of parameters does."""
    sources = {name: root + name[1:] for name in wanted if name[:1] == top}
    statistics = [name for name in wanted if name[:1] != top]
    # An `nnx.State` has them among the parameters. The others have them beside `params`.
    parent = root[:-1]
    for place in (root, parent, (*parent, _STATISTICS), (*parent, "batch_stats")):
        if any(place + name[1:] in stored for name in statistics):
            sources |= {name: place + name[1:] for name in statistics}
            break
    return _checked(sources, {root}, wanted, stored)


def _checked(
    sources: dict[Name, Name],
    subtrees: set[Name],
    wanted: Mapping[Name, object],
    stored: Mapping[Name, Entry],
) -> _Match:
    """Every source must be there and fit, and nothing else may lie in the `subtrees`."""
    found = {name: source for name, source in sources.items() if source in stored}
    problems = [f"{'/'.join(x)} is not in the checkpoint" for x in sources if x not in found]
    used = set(found.values())
    problems += [
        f"{'/'.join(name)} is missing from the state"
        for name in stored
        if name not in used
        and any(name[: len(subtree)] == subtree for subtree in subtrees)
        and not _is_of_rngs(name, stored)
    ]
    for name, source in found.items():
        if not _fits(stored[source], _described(wanted[name])):
            now = leaves.describe("/".join(name), wanted[name])
            problems.append(f"{'/'.join(source)} is {stored[source]}, and the state has {now}")
    return _Match(found, problems)


def _is_of_rngs(name: Name, stored: Mapping[Name, Entry]) -> bool:
    """An `nnx.State` holds a key and a count for each of the model's streams of random numbers."""
    pair = [(*name[:-1], "key"), (*name[:-1], "count")]
    return name in pair and all(one in stored for one in pair)


def _described(leaf: object) -> Entry:
    """A leaf of the state as it would be stored."""
    if leaves.is_key(leaf):
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    array = leaf if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) else np.asarray(leaf)
    return Entry((), array.shape, np.dtype(array.dtype))


def _fits(stored: Entry, wanted: Entry) -> bool:
    # A TrainState's step is a Python int before the first update, and an int32 after it.
    alike = any(
        jnp.issubdtype(stored.dtype, kind) and jnp.issubdtype(wanted.dtype, kind)
        for kind in (jnp.floating, jnp.signedinteger)
    )
    return stored.shape == wanted.shape and (alike or stored.dtype == wanted.dtype)


def _load(found: Contents, name: str, like: object) -> object:
    entry, wanted = found.layout.arrays[name], _described(like)
    sharding = getattr(like, "sharding", None)
    values: object
    if sharding is None or name not in found.stored:
        values = entries.joined(entry, found.pieces(name)).astype(wanted.dtype, copy=False)
        if sharding is not None:
            whole = [(tuple((0, size) for size in entry.shape), values)]
            values = shards.assemble(entry.shape, wanted.dtype, sharding, whole)
    else:
        reads = {
            region: found.stored[name].begin_read(shards.as_slices(region))
            for region in shards.regions_of(entry.shape, sharding)
        }
        try:
            pieces = ((region, reads.pop(region)()) for region in list(reads))
            values = shards.assemble(entry.shape, wanted.dtype, sharding, pieces)
        except Damaged as damage:
            raise Damaged(f"{name} {damage}") from damage
    return leaves.as_it_was(leaves.describe(name, like), values, sharding, like)
