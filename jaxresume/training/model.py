"""An NNX model as plain dicts of arrays, and back again."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import LoraConfig
from jaxresume.errors import Refused
from jaxresume.training import adapted, adapters, lora, shared, subtrees, tuning
from jaxresume.training.axes import LAYERS, Names

T = TypeVar("T")
_Weights = nnx.State[str, nnx.Variable[jax.Array]]

# The state of the model's own `Rngs` is split off and never stored: each pass derives new keys.
_KINDS = (nnx.Param, nnx.RngState, ...)

# Models are built under `jit`, where Flax would take a plain array attribute for static data.
for _tracer in jax.core.Tracer.__subclasses__():
    nnx.register_data_type(_tracer)


class ModelDef:
    """A model's structure without its values.

    Attributes:
        axes: The names of each weight's axes, for the weights that have them.
        layer_axes: For each weight that is a stack of layers, the axis that they lie along.
        layers: The nested dicts of `params`, without the weights.
        tuning: Which weights have adapters, and which are frozen.
    """

    def __init__(
        self,
        build: Callable[[nnx.Rngs], nnx.Module],
        dtype: DTypeLike = jnp.float32,
        lora_config: LoraConfig | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        if hasattr(build, "init_with_output"):
            raise Refused("Give a Linen module as model=jr.linen(module, example_input).")
        # Flax would take the names of a weight's axes for those of a mesh, and cut it at once.
        build = nnx.use_eager_sharding(False)(build)
        self._build, self._dtype = build, dtype
        self._lora_config, self._freeze = lora_config, freeze
        try:
            jax.eval_shape(self._study)
        except jax.errors.JAXTypeError:
            # The model's constructor needs real values, as in `float(jnp.linspace(0, 1)[3])`.
            self._build = jax.ensure_compile_time_eval()(build)
            jax.eval_shape(self._study)

    def _study(self) -> None:
        model = self._build(nnx.Rngs(jax.random.key(0, impl="threefry2x32")))
        if not isinstance(model, nnx.Module):
            raise Refused(f"A task's model must be an nnx.Module, not a {type(model).__name__}.")
        _, *states = nnx.split(model, *_KINDS)
        self._structures = [jax.tree.structure(state) for state in states]
        self.axes = _axes_of(states[0])
        self.layers = subtrees.without_weights(nnx.to_pure_dict(states[0]))
        self._rng_shapes = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(states[1])]
        self._own_state = [path for path, _ in nnx.to_flat_state(states[2])]
        self._prepare_tuning(model, states[0])
        _compute_in(model, self._dtype)
        model.train()
        self._graphs = {True: nnx.graphdef(model)}
        model.eval()
        self._graphs[False] = nnx.graphdef(model)

    def look_at(self, question: Callable[[nnx.Module], T]) -> T:
        """Call `question` on the model, built with only shapes and without adapters."""
        answers: list[T] = []

        def ask() -> None:
            answers.append(question(self._build(nnx.Rngs(jax.random.key(0, impl="threefry2x32")))))

        jax.eval_shape(ask)
        return answers[0]

    @property
    def layer_axes(self) -> dict[str, int]:
        return {name: axes.index(LAYERS) for name, axes in self.axes.items() if LAYERS in axes}

    def _prepare_tuning(self, model: nnx.Module, params: _Weights) -> None:
        self.tuning = tuning.Tuning()
        self._adapted_kernels: set[str] = set()
        if self._lora_config is None and not self._freeze:
            return
        layers = dict(nnx.iter_graph(model))
        matrices = dict.fromkeys(subtrees.by_name(nnx.to_pure_dict(params)))
        for path, weight in nnx.to_flat_state(params):
            name, layer = _name_of(path), layers.get(path[:-1])
            axes = self.axes.get(name, ())
            if matrix := adapters.as_matrix(path, weight.get_value(), axes, layer):
                matrices[name] = matrix
        other_names = shared.other_names(model, (path for path, _ in nnx.to_flat_state(params)))
        self.tuning = tuning.choose(
            matrices, other_names, self.layer_axes, self._lora_config, self._freeze
        )
        for target in self.tuning.targets.values():
            self.axes |= target.adapter_axes()
        # With or without an adapter, an `AdaptedKernel` is cast one layer at a time.
        stacks = self.tuning.frozen & {*self.layer_axes} if self._dtype != jnp.float32 else ()
        for name in {*self.tuning.targets, *stacks}:
            matrix = matrices.get(name)
            if (
                matrix
                and matrix.path[-1] == "kernel"
                and adapted.adapt(layers.get(matrix.path[:-1]))
            ):
                self._adapted_kernels.add(name)

    def initial(self, key: jax.Array) -> tuple[Tree, Tree]:
        """The weights with their adapters, and the other variables, such as batch statistics."""
        _, *states = nnx.split(self._build(nnx.Rngs(key)), *_KINDS)
        params, others = states[0], states[2]
        # A weak type would turn strong in the first step, and cost a second compilation.
        strong = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), (params, others))
        weights = self.tuning.with_new_adapters(nnx.to_pure_dict(strong[0]), key)
        return weights, nnx.to_pure_dict(strong[1])

    def assemble(
        self, params: Tree, model_state: Tree, key: jax.Array, *, training: bool
    ) -> nnx.Module:
        rngs = [
            _rng_leaf(jax.random.fold_in(key, number), *shape)
            for number, shape in enumerate(self._rng_shapes)
        ]
        others = [
            jax.tree.unflatten(structure, jax.tree.leaves(part))
            for structure, part in zip(self._structures[1:], (rngs, model_state), strict=True)
        ]
        model: nnx.Module = nnx.merge(self._graphs[training], self._weights(params), *others)
        return model

    def _weights(self, params: Tree) -> _Weights:
        """The weights as the model computes with them: cast, and with their adapters."""
        if not self.tuning.targets and not self._adapted_kernels:
            leaves = [self._for_compute(leaf) for leaf in jax.tree.leaves(params)]
            cast: _Weights = jax.tree.unflatten(self._structures[0], leaves)
            return cast
        adapter_names = {name: lora.adapter_names(name) for name in self.tuning.targets}
        of_adapters = {name for pair in adapter_names.values() for name in pair}
        base = subtrees.select(params, lambda name: name not in of_adapters)
        state = jax.tree.unflatten(self._structures[0], jax.tree.leaves(base))
        values, weights = subtrees.by_name(params), {}
        for path, weight in nnx.to_flat_state(state):
            name = _name_of(path)
            if name not in adapter_names and name not in self._adapted_kernels:
                weights[path] = jax.tree.map(self._for_compute, weight)
                continue
            pair = adapter_names.get(name)
            adapter = (values[pair[0]], values[pair[1]]) if pair else None
            dtype = self._type_for(values[name])
            factors = adapted.Factors(values[name], adapter, self.tuning.scale, dtype)
            if name in self._adapted_kernels:
                weights[path] = adapted.AdaptedKernel.from_metadata(factors, weight.get_metadata())
            else:
                weights[path] = weight.replace(factors.merged())
        return nnx.from_flat_state(weights)

    def state_of(self, model: nnx.Module, like: Tree) -> Tree:
        """The variables after a pass. Those that the pass added, as `sow` does, are left out."""
        now = dict(nnx.to_flat_state(nnx.state(model)))
        values = jax.tree.leaves([now[path] for path in self._own_state])
        before, structure = jax.tree.flatten(like)
        after = [jnp.asarray(new, old.dtype) for new, old in zip(values, before, strict=True)]
        return jax.tree.unflatten(structure, after)

    def _for_compute(self, weight: jax.Array) -> jax.Array:
        return weight.astype(self._dtype) if weight.dtype == jnp.float32 else weight

    def _type_for(self, weight: jax.Array) -> DTypeLike:
        return self._dtype if weight.dtype == jnp.float32 else weight.dtype


def _name_of(path: Sequence[object]) -> str:
    return "/".join(map(str, path))


def _axes_of(params: _Weights) -> dict[str, Names]:
    """What `nnx.with_partitioning` has named the axes of each weight, where it was used."""
    return {
        _name_of(path): tuple(names)
        for path, weight in nnx.to_flat_state(params)
        if (names := weight.get_metadata("out_sharding", None)) and not isinstance(names, Sharding)
    }


def _rng_leaf(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.split(key, shape)
    return jnp.zeros(shape, dtype)


def _compute_in(model: nnx.Module, dtype: DTypeLike) -> None:
    """Set the `dtype` of each layer that has none, so that the layers cast their own inputs.

    Casting the batch instead would also round targets and weights.
    """
    if dtype == jnp.float32:
        return
    for _, layer in nnx.iter_graph(model):
        # Embed fills in its table's type where it is given none.
        is_open = getattr(layer, "dtype", dtype) is None or isinstance(layer, nnx.Embed)
        if is_open and isinstance(layer, nnx.Module):
            vars(layer)["dtype"] = dtype
