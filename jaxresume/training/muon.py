"""Muon's usual recipe: it updates the hidden matrices, and Adam updates all other weights."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxresume.checkpoint.leaves import Tree, map_named
from jaxresume.config.schema import OptimizerConfig
from jaxresume.errors import Refused
from jaxresume.training import adapters, lora
from jaxresume.training.adapters import Matrix
from jaxresume.training.model import ModelDef

# For each weight, how many of its last axes are inputs and outputs. None gives it to Adam.
Matrices: TypeAlias = Mapping[str, tuple[int, int] | None]

_EMBEDDING = re.compile(r"(?i)(.*_)?(emb|embed|embeddings?|wte|wpe)(_tokens|_positions|_\d+)?")
_OUTPUT = re.compile(r"(?i)(lm_|cls_|output_)?head|classifier|logits|readout|unembed(ding)?")
_DIMENSIONS = "muon_weight_dimension_numbers"


def is_used(config: OptimizerConfig) -> bool:
    return config.name.lower() == "muon" and config.muon_hidden_only


def hidden_matrices(model_def: ModelDef) -> Matrices:
    """Decide for each weight whether Muon updates it. An adapter follows its weight."""
    found = model_def.look_at(lambda model: _hidden(model, model_def))
    for target in model_def.tuning.targets:
        found |= dict.fromkeys(lora.adapter_names(target), (1, 1) if found.get(target) else None)
    return found


def options(
    given: Mapping[str, object], matrices: Matrices, stacks: Mapping[str, int], section: str
) -> dict[str, object]:
    """More arguments for `optax.contrib.muon`. `stacks` gives each stacked weight's layer axis."""
    if given.get(_DIMENSIONS) is not None:
        raise Refused(
            f"{section}.{_DIMENSIONS} cannot be set in a config. Choose weights with "
            "optimizer.groups, or give the task an optimizer of its own."
        )

    def dimensions(name: str, weight: jax.Array) -> object:
        axes = tuple(axis for axis in range(weight.ndim) if axis != stacks.get(name))
        if (counts := matrices.get(name, (1, 1) if len(axes) == 2 else None)) is None:
            return None
        inputs, outputs = axes[-sum(counts) : -counts[1]], axes[-counts[1] :]
        return optax.contrib.MuonDimensionNumbers(inputs, outputs)

    return {_DIMENSIONS: lambda params: map_named(dimensions, params)}


def adam_peak(given: Mapping[str, object], section: str) -> float | None:
    """The checked `adam_learning_rate`. In Optax it is constant, but here it is a peak rate."""
    peak = given.get("adam_learning_rate")
    if peak is None:
        return None
    if isinstance(peak, bool) or not isinstance(peak, int | float) or not 0 <= peak < math.inf:
        raise Refused(f"{section}.adam_learning_rate must be a number from 0 on, not {peak!r}.")
    return peak


def decaying_only(
    is_decayed: Callable[[str, jax.Array], bool], muon: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Apply weight decay only to the weights for which `is_decayed` is true."""
    # Optax gives Muon's Adam no mask. It reads weights only to decay them, so zeros turn that off.

    def update(gradients: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        shown = map_named(lambda name, x: x if is_decayed(name, x) else jnp.zeros_like(x), params)
        changes, state = muon.update(gradients, state, shown)
        return changes, state

    return optax.GradientTransformation(muon.init, update)


def _hidden(model: nnx.Module, model_def: ModelDef) -> dict[str, tuple[int, int] | None]:
    layers, stacks = dict(nnx.iter_graph(model)), model_def.layer_axes
    paths = {id(node): path for path, node in layers.items() if isinstance(node, nnx.Param)}
    found: dict[str, tuple[int, int] | None] = {}
    matrices: dict[str, Matrix] = {}
    tables, has_head = [], False
    for weight in _in_order(model, set()):
        path = paths.get(id(weight), ())
        name, value = "/".join(map(str, path)), weight.get_value()
        found[name] = None
        if not (path and isinstance(value, jax.Array)):
            continue
        # In Linen, a weight with named axes lies in a box, as its `value`.
        path = path[:-1] if len(path) > 1 and path[-1] == "value" else path
        shape = [size for axis, size in enumerate(value.shape) if axis != stacks.get(name)]
        one_layer = jax.ShapeDtypeStruct(shape, value.dtype)
        if (matrix := adapters.as_matrix(path, one_layer, (), layers.get(path[:-1]))) is None:
            continue
        own_names = [str(part) for part in path[-2:]] if path[-1] == "kernel" else [str(path[-1])]
        if any(map(_EMBEDDING.fullmatch, own_names)):
            tables += [matrix] if path[-1] != "kernel" else []
        elif "vocab" in model_def.axes.get(name, ()) or any(map(_OUTPUT.fullmatch, own_names)):
            has_head = True
        else:
            matrices[name] = matrix

    kernels = [name for name, matrix in matrices.items() if matrix.path[-1] == "kernel"]
    last = kernels[-1] if kernels and not has_head else None
    if last and last not in stacks and _may_be_the_output(matrices[last], tables):
        del matrices[last]
    for name, matrix in matrices.items():
        inputs = matrix.shape[matrix.first_input : matrix.first_output]
        outputs = matrix.shape[matrix.first_output :]
        if min(math.prod(inputs), math.prod(outputs)) > 1:
            found[name] = len(inputs), len(outputs)
    return found


def _may_be_the_output(last: Matrix, tables: list[Matrix]) -> bool:
    """Whether the last layer may be the output layer. Tied embeddings may be that instead."""
    outputs = math.prod(last.shape[last.first_output :])
    if not tables:
        return True
    if any(outputs == table.shape[-1] for table in tables):
        return False
    is_outside_blocks = len(last.path) == 2
    return is_outside_blocks or any(outputs == table.shape[0] for table in tables)


def _in_order(node: object, seen: set[int]) -> Iterator["nnx.Param[jax.Array]"]:
    """The weights in the order in which the model made them. Flax sorts them by name."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, nnx.Param):
        yield node
    elif isinstance(node, nnx.Pytree | dict):
        for child in (node if isinstance(node, dict) else vars(node)).values():
            yield from _in_order(child, seen)
    elif isinstance(node, list | tuple):
        for child in node:
            yield from _in_order(child, seen)
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        for field in dataclasses.fields(node):
            yield from _in_order(getattr(node, field.name, None), seen)
