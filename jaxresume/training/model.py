"""An NNX model as plain dicts of arrays, and back again."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused
from jaxresume.training.axes import Names

# The state of the model's own `Rngs` is split off and never stored: each pass derives it anew.
_KINDS = (nnx.Param, nnx.RngState, ...)

# Models are built under `jit`, where Flax would take a plain array attribute for static data.
for _tracer in jax.core.Tracer.__subclasses__():
    nnx.register_data_type(_tracer)


class ModelDef:
    """A model's structure without its values."""

    def __init__(
        self, build: Callable[[nnx.Rngs], nnx.Module], dtype: DTypeLike = jnp.float32
    ) -> None:
        if hasattr(build, "init_with_output"):
            raise Refused("Give a Linen module as model=jr.linen(module, example_input).")
        # Flax would take the names of a weight's axes for those of a mesh, and cut it at once.
        build = nnx.use_eager_sharding(False)(build)
        self._build, self._dtype = build, dtype
        try:
            jax.eval_shape(self._study)
        except jax.errors.JAXTypeError:
            # It computes with arrays as it is built, as in `float(jnp.linspace(0, 1)[3])`.
            self._build = jax.ensure_compile_time_eval()(build)
            jax.eval_shape(self._study)

    def _study(self) -> None:
        model = self._build(nnx.Rngs(jax.random.key(0, impl="threefry2x32")))
        if not isinstance(model, nnx.Module):
            raise Refused(f"A task's model must be an nnx.Module, not a {type(model).__name__}.")
        _, *states = nnx.split(model, *_KINDS)
        self._structures = [jax.tree.structure(state) for state in states]
        self.axes = _axes_of(states[0])
        self._rng_shapes = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(states[1])]
        self._own_state = [path for path, _ in nnx.to_flat_state(states[2])]
        _compute_in(model, self._dtype)
        model.train()
        self._graphs = {True: nnx.graphdef(model)}
        model.eval()
        self._graphs[False] = nnx.graphdef(model)

    def initial(self, key: jax.Array) -> tuple[Tree, Tree]:
        """The weights, and the model's other variables, such as batch statistics."""
        _, *states = nnx.split(self._build(nnx.Rngs(key)), *_KINDS)
        params, others = states[0], states[2]
        # A weak type would turn strong in the first step, and cost a second compilation.
        strong = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), (params, others))
        return nnx.to_pure_dict(strong[0]), nnx.to_pure_dict(strong[1])

    def assemble(
        self, params: Tree, model_state: Tree, key: jax.Array, *, training: bool
    ) -> nnx.Module:
        rngs = [
            _rng_leaf(jax.random.fold_in(key, number), *shape)
            for number, shape in enumerate(self._rng_shapes)
        ]
        parts = (jax.tree.map(self._for_compute, params), rngs, model_state)
        states = [
            jax.tree.unflatten(structure, jax.tree.leaves(part))
            for structure, part in zip(self._structures, parts, strict=True)
        ]
        model: nnx.Module = nnx.merge(self._graphs[training], *states)
        return model

    def state_of(self, model: nnx.Module, like: Tree) -> Tree:
        """The variables after a pass. Those that the pass added, as `sow` does, are left out."""
        now = dict(nnx.to_flat_state(nnx.state(model)))
        values = jax.tree.leaves([now[path] for path in self._own_state])
        before, structure = jax.tree.flatten(like)
        after = [jnp.asarray(new, old.dtype) for new, old in zip(values, before, strict=True)]
        return jax.tree.unflatten(structure, after)

    def _for_compute(self, weight: jax.Array) -> jax.Array:
        return weight.astype(self._dtype) if weight.dtype == jnp.float32 else weight


def _axes_of(params: nnx.State[str, nnx.Variable[jax.Array]]) -> dict[str, Names]:
    """What `nnx.with_partitioning` has named the axes of each weight, where it was used."""
    return {
        "/".join(map(str, path)): tuple(names)
        for path, weight in nnx.to_flat_state(params)
        if (names := weight.get_metadata("out_sharding", None)) and not isinstance(names, Sharding)
    }


def _rng_leaf(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.split(key, shape)
    return jnp.zeros(shape, dtype)


def _compute_in(model: nnx.Module, dtype: DTypeLike) -> None:
    """Set the layers' own `dtype` where it is open, so that they cast their inputs themselves.

    Casting the batch instead would also round targets and weights.
    """
    if dtype == jnp.float32:
        return
    for _, layer in nnx.iter_graph(model):
        # Embed fills in its table's type where it is given none.
        is_open = getattr(layer, "dtype", dtype) is None or isinstance(layer, nnx.Embed)
        if is_open and isinstance(layer, nnx.Module):
            vars(layer)["dtype"] = dtype
