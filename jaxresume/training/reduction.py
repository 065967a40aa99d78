"""Two ways to add up the microbatches of a batch: the usual one, and one of a fixed order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.lax import optimization_barrier
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import DataConfig
from jaxresume.data.pytrees import count_rows
from jaxresume.errors import Refused
from jaxresume.run.placing import Batch
from jaxresume.training.axes import BATCH, TENSOR, batch_parts
from jaxresume.training.microbatches import count_passes, cut, has_examples, padded, pick, specs

# (model state, microbatch, its number) -> (terms to add up, new model state)
Pass = Callable[[Tree, Batch, jax.Array], tuple[Tree, Tree]]
# What these give depends on the order in which they add.
_SUMS = {"reduce_sum", "reduce_prod", "cumsum", "dot_general", "conv_general_dilated"}


class Reduction(Protocol):
    smallest_shard: ClassVar[int]  # FSDP leaves an array whole whose shards would have fewer values

    def require_fit(self, batch_size: int | None) -> None: ...
    def __call__(self, one: Pass, model_state: Tree, batch: Batch) -> tuple[Tree, Tree]: ...
    def for_norm(self, gradients: Tree) -> Tree: ...
    def check_update(self, update: Callable[..., Tree], *arguments: Tree) -> None: ...


@dataclass(frozen=True)
class Accumulate:
    """One microbatch after another, each spread over all devices."""

    mesh: Mesh
    size: int | None  # None takes each batch in one pass
    smallest_shard: ClassVar[int] = 1

    def require_fit(self, batch_size: int | None) -> None:
        size, parts = self.size or batch_size, batch_parts(self.mesh)
        if size and size % parts:
            raise Refused(
                f"A pass of {size} examples (train.microbatch_size, or else data.batch_size) "
                f"does not divide among {parts} devices. Use a multiple of {parts}."
            )

    def __call__(self, one: Pass, model_state: Tree, batch: Batch) -> tuple[Tree, Tree]:
        count = count_passes(batch, self.size)
        if count == 1 or self.size is None:
            if count_rows(batch) % batch_parts(self.mesh):
                # Every device got the whole batch. Inside a step, XLA can cut it unevenly.
                batch = self._spread(batch, PartitionSpec(BATCH))
            return one(model_state, batch, jnp.int32(0))
        microbatches = cut(padded(batch, count * self.size), self.size)
        microbatches = self._spread(microbatches, PartitionSpec(None, BATCH))

        def add(number: jax.Array, carry: tuple[Tree, Tree]) -> Tree:
            rows = pick(microbatches, number)
            terms, new_state = one(carry[1], rows, number)
            added = (_add(carry[0], terms), new_state)
            return choose(has_examples(rows), added, carry)  # Padding alone adds nothing.

        terms, _ = jax.eval_shape(one, model_state, pick(microbatches, 0), jnp.int32(0))
        result: tuple[Tree, Tree] = jax.lax.fori_loop(0, count, add, (_zero(terms), model_state))
        return result

    def _spread(self, batch: Batch, spec: PartitionSpec) -> Batch:
        shardings = jax.tree.map(lambda x: NamedSharding(self.mesh, x), specs(batch, spec))
        return jax.lax.with_sharding_constraint(batch, shardings)

    def for_norm(self, gradients: Tree) -> Tree:
        return gradients

    def check_update(self, update: Callable[..., Tree], *arguments: Tree) -> None:
        pass


@dataclass(frozen=True)
class TreeReduce:
    """The same bits on any number of devices.

    Each microbatch runs whole on one device, and the results are added in one pairwise tree:
    its lower levels on each device, its upper ones between devices. Where the number of
    microbatches is no power of two, its odd factor is added in turn at the tree's leaves.

    Under FSDP the weights are gathered for the step, and only the update is made on the shards.
    """

    mesh: Mesh
    size: int
    version: int  # train.reduction_version
    # XLA compiles the update of a very small shard without a loop, and that rounds differently.
    smallest_shard: ClassVar[int] = 256

    def require_fit(self, batch_size: int | None) -> None:
        """`batch_size` is that of a full batch, if the data has one."""
        if TENSOR in self.mesh.shape:
            raise Refused(
                "train.fixed_reduction cannot hold with mesh.tensor, which cuts the sums inside a "
                "matrix product by the number of devices. Use mesh.tensor=1."
            )
        devices = self.mesh.size
        usable = devices & (devices - 1) == 0
        if batch_size is None:
            if not usable:
                raise Refused(
                    f"train.fixed_reduction cannot hold on {devices} devices: their number must "
                    "be a power of two."
                )
            return
        count = batch_size // self.size
        if count % devices or not usable:
            fitting = ", ".join(str(2**level) for level in range((count & -count).bit_length()))
            smaller = f", or train.microbatch_size={batch_size // devices}" * (
                usable and batch_size % devices == 0
            )
            raise Refused(
                f"train.fixed_reduction cannot hold on {devices} devices: their number must be a "
                f"power of two that divides the {count} microbatches of a batch. Use "
                f"{fitting} devices{smaller}."
            )

    def _count(self, batch: Batch) -> int:
        """The microbatches in the tree. Those that only pad the batch add negative zero.

        Doubling their number puts the same tree beside an empty one, which changes no bit.
        """
        count = count_passes(batch, self.size)
        if count_rows(batch) % self.size:
            count = 1 << (count - 1).bit_length()
        while count % self.mesh.size:
            count *= 2
        return count

    def __call__(self, one: Pass, model_state: Tree, batch: Batch) -> tuple[Tree, Tree]:
        def butterfly(_: jax.Array, total: Tree) -> Tree:
            for level in range(self.mesh.size.bit_length() - 1):
                pairs = [(device, device ^ (1 << level)) for device in range(self.mesh.size)]
                total = _add(total, jax.lax.ppermute(total, BATCH, pairs))
            return total

        def on_each_device(model_state: Tree, batch: Batch) -> Tree:
            local = self._local_sum(
                one, model_state, cut(batch, self.size), count // self.mesh.size
            )
            return _sealed_loop(1, butterfly, local)

        count, whole = self._count(batch), PartitionSpec()
        batch = padded(batch, count * self.size)
        given = (whole, specs(batch, PartitionSpec(BATCH)))
        terms, changes, passes = jax.shard_map(
            on_each_device, mesh=self.mesh, in_specs=given, out_specs=whole, check_vma=False
        )(model_state, batch)
        return terms, jax.tree.map(lambda old, by: _applied(old, by, passes), model_state, changes)

    def for_norm(self, gradients: Tree) -> Tree:
        """The gradients, kept whole. Otherwise XLA would add up their norm shard by shard."""
        if self.mesh.shape["fsdp"] == 1:
            return gradients
        return jax.lax.with_sharding_constraint(
            gradients, NamedSharding(self.mesh, PartitionSpec())
        )

    def check_update(self, update: Callable[..., Tree], *arguments: Tree) -> None:
        """Refuse an optimizer whose `update` would add up a weight's values shard by shard."""
        if self.mesh.shape["fsdp"] > 1 and _has_sums(jax.make_jaxpr(update)(*arguments).jaxpr):
            raise Refused(
                "train.fixed_reduction cannot hold with mesh.fsdp and this optimizer, which takes "
                "norms or products of whole weights: their bits would depend on the shards. Use "
                "mesh.fsdp=1, or an optimizer that treats each value by itself, such as adamw."
            )

    def _local_sum(self, one: Pass, model_state: Tree, microbatches: Batch, count: int) -> Tree:
        first = jax.lax.axis_index(BATCH) * count
        if count == 1 and self.version > 1:
            # With a single microbatch, XLA knows its index and moves the pass out of the loop.
            # There it is fused with other operations, and may round differently.
            microbatches = jax.tree.map(lambda x: x.repeat(2, 0) if x.ndim else x, microbatches)

        def term(index: jax.Array) -> Tree:
            inputs = optimization_barrier((model_state, pick(microbatches, index), first + index))
            terms, new_state = optimization_barrier(one(*inputs))
            result = (terms, jax.tree.map(_change, model_state, new_state), jnp.int32(1))
            return choose(has_examples(inputs[1]), result, _zero(result))

        shapes = jax.eval_shape(term, jnp.int32(0))

        def subtree(start: jax.Array, width: int) -> Tree:
            """One loop for each level, so memory grows with the logarithm of the width."""
            parts = width if width % 2 else 2

            def add(part: jax.Array, total: Tree) -> Tree:
                at = start + part * (width // parts)
                return _add(total, term(at) if width % 2 else subtree(at, width // 2))

            return _sealed_loop(parts, add, _zero(shapes))

        return subtree(jnp.int32(0), count)


def require_fit(reduction: Reduction, data: DataConfig) -> None:
    """Refuse a batch size that the mesh cannot take, however late in the run it comes."""
    reduction.require_fit(data.batch_size)
    for step, size in (data.batch_ramp or {}).items():
        try:
            reduction.require_fit(size)
        except Refused as error:
            raise Refused(
                f"data.batch_ramp has the size {size} from step {step}. {error}"
            ) from None


def _has_sums(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name in _SUMS or any(map(_has_sums, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _sealed_loop(length: int, body: Callable[[jax.Array, Tree], Tree], start: Tree) -> Tree:
    """A loop that XLA cannot remove even at length 1, because it is not told the length.

    Fused operations round differently. On a CPU, XLA fuses across a barrier, but never across a
    loop. So with this loop, the passes and the update compile the same on any number of devices.
    """
    return jax.lax.fori_loop(jnp.int32(0), optimization_barrier(jnp.int32(length)), body, start)


def _change(old: jax.Array, new: jax.Array) -> jax.Array:
    if not jnp.issubdtype(old.dtype, jnp.number):
        if new is old:
            return jnp.zeros((), jnp.int32)
        raise Refused(f"train.fixed_reduction cannot combine changes to a {old.dtype} variable.")
    return jnp.where(new == old, 0, new - old)


def _applied(old: jax.Array, change: jax.Array, passes: jax.Array) -> jax.Array:
    """Apply the summed `change` of all passes: its mean to a float, and its sum to an integer."""
    if jnp.issubdtype(old.dtype, jnp.inexact):
        return old + (change / passes).astype(old.dtype)
    return old + change if jnp.issubdtype(old.dtype, jnp.number) else old


def choose(condition: jax.Array, yes: Tree, no: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _add(one: Tree, other: Tree) -> Tree:
    return jax.tree.map(jnp.add, one, other)


def _zero(like: Tree) -> Tree:
    """Arrays of -0.0, the only value for which `zero + x` has the same bits as every `x`."""
    return jax.tree.map(lambda x: jnp.full(x.shape, -0.0, x.dtype), like)
