"""The weights that a new run takes from a checkpoint, where either of the two may use LoRA."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxresume import hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.checkpoint.reading import contents, shards
from jaxresume.config.schema import LoraConfig
from jaxresume.messages import log
from jaxresume.run.resume import init_from
from jaxresume.storage.files import Path
from jaxresume.tasks import recorded
from jaxresume.tasks.recorded import Lora
from jaxresume.training import lora, subtrees
from jaxresume.training.step import State


def with_weights(state: State, name: str, config: LoraConfig | None) -> State:
    """`state` with the parameters and the model's other variables from the checkpoint `name`.

    Saved adapters are kept if this run has the same LoRA settings. Otherwise they are merged into
    their weights.
    """
    path, saved = init_from.find(name)
    base, new = lora.split(state["params"]) if config else (state["params"], {})

    def read(params: Tree) -> State:
        # The random weights are freed first, so that the devices never hold the model twice.
        wanted = jax.tree.map(shards.release, {"params": params})
        return dict(
            init_from.read_into({**wanted, "model_state": state["model_state"]}, path, saved)
        )

    theirs = None
    if saved:
        theirs = recorded.lora_of(saved.run.conditions.settings, recorded.parameters(saved))
    if theirs is None:
        keeps_adapters = bool(new) and saved is None and _has_adapters(path)
    else:
        keeps_adapters = config is not None and _are_the_same(theirs, config, state["params"])
    if keeps_adapters:
        return {**state, **read(state["params"])}
    if saved is None or theirs is None:
        loaded = read(base)
    else:
        loaded = read(_with_room_for(theirs, saved, base))
        loaded["params"] = _merged(loaded["params"], theirs)
        log.info(f"the adapters of {path} are merged into its weights")
    return {**state, **loaded, "params": lora.join(loaded["params"], new)}


def _has_adapters(path: Path) -> bool:
    """Whether a checkpoint of stock Orbax, which records no settings, has LoRA adapters."""
    with init_from.damage_refused(path):
        names = hosts.together(
            "look for adapters", lambda: [*contents.read_checked(path).layout.arrays]
        )
    return bool(lora.adapters_among([name.removesuffix("/value") for name in names]))


def _are_the_same(theirs: Lora, config: LoraConfig, params: Tree) -> bool:
    own = lora.adapters_among(subtrees.by_name(params))
    return (theirs.rank, theirs.alpha, theirs.adapters) == (config.rank, config.alpha, own)


def _with_room_for(theirs: Lora, saved: Manifest, params: Tree, prefix: str = "") -> Tree:
    """`params`, with a `ShapeDtypeStruct` for each saved adapter next to its weight."""
    filled = dict(params)
    for key, value in params.items():
        if isinstance(value, dict):
            filled[key] = _with_room_for(theirs, saved, value, f"{prefix}{key}/")
        for name in theirs.adapters.get(f"{prefix}{key}", ()):
            stored = saved.leaves[f"params/{name}"]
            filled[name.removeprefix(prefix)] = jax.ShapeDtypeStruct(
                stored.shape,
                leaves.dtype_of(stored),
                sharding=NamedSharding(value.sharding.mesh, PartitionSpec()),
            )
    return filled


def _merged(params: Tree, theirs: Lora) -> Tree:
    """Add the adapters to their weights, in place. Each weight keeps its sharding."""
    values = subtrees.by_name(params)

    def merge(name: str, weight: jax.Array) -> jax.Array:
        if name not in theirs.adapters:
            return weight
        a, b = (values[matrix] for matrix in theirs.adapters[name])
        add = jax.jit(lora.merged_weight, out_shardings=weight.sharding, donate_argnums=0)
        merged: jax.Array = add(weight, a, b, theirs.scale)
        return merged

    return leaves.map_named(merge, lora.split(params)[0])
