"""A Flax Linen module as a task's model."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused

if TYPE_CHECKING:
    from flax import linen as nn

# The names by which Linen modules ask for their mode, and each one's value in training.
_MODES = {"train": True, "training": True, "is_training": True, "deterministic": False}


def linen(module: "nn.Module", *example: Tree) -> Callable[[nnx.Rngs], nnx.Module]:
    """Make a Flax Linen module a task's model.

    The loss calls the model with the arguments of the module's `__call__`. The trainer supplies the
    random keys, the mutable collections, and any argument named `train`, `training`, `is_training`
    or `deterministic`.

    Args:
        module: An instance of a `flax.linen.Module`.
        *example: The arguments to initialise it on, such as a batch of one input.

    Returns:
        A function to give as `Task.model`. The weights keep their Linen names in a checkpoint.

    Raises:
        Refused: `module` is a class, or not a Linen module.

    Example:
        >>> task = jr.Task(model=jr.linen(Net(), np.zeros((1, 2), np.float32)), loss=loss)
    """
    if isinstance(module, type) or not hasattr(module, "init_with_output"):
        raise Refused(f"jr.linen takes an instance of a flax.linen.Module, not {module!r}.")
    return lambda rngs: _Bound(module, example, rngs)


class _Bound(nnx.Module):
    """Each parameter and each other collection is an attribute, so leaves keep Linen's names."""

    def __init__(self, module: "nn.Module", example: tuple[Tree, ...], rngs: nnx.Rngs) -> None:
        self._module, self._rngs = nnx.static(module), rngs.fork()
        self.deterministic = False  # `train()` and `eval()` set this.
        others = dict(module.init(rngs(), *example, **self._mode()))
        params = others.pop("params", {})
        # What `sow` collects is a tuple that grows with each call, and no part of the state.
        others = {name: tree for name, tree in others.items() if not _is_sown(tree)}
        if clash := {*params} & {*others, *dir(self)}:
            raise Refused(f"The module has a parameter or a layer named {min(clash)}. Rename it.")
        self._params, self._collections = tuple(params), tuple(others)
        for kind, group in ((nnx.Param, params), (nnx.Variable, others)):
            for name, tree in group.items():
                setattr(self, name, nnx.data(_as_variables(kind, tree)))

    def __call__(self, *arguments: Tree, rngs: nnx.Rngs | None = None, **options: Any) -> Tree:
        variables = {"params": self._values(self._params), **self._values(self._collections)}
        result, changed = self._module.apply(
            variables,
            *arguments,
            # Linen derives every stream that it is not given from this one.
            rngs={"params": (rngs or self._rngs)()},
            mutable=[] if self.deterministic else list(self._collections),
            **({} if "method" in options else self._mode()) | options,
        )
        for name, tree in changed.items():
            jax.tree.map(_assign, getattr(self, name), tree, is_leaf=_is_variable)
        return result

    def _mode(self) -> dict[str, Any]:
        asked = inspect.signature(self._module.__call__).parameters
        return {name: _MODES[name] != self.deterministic for name in _MODES if name in asked}

    def _values(self, names: tuple[str, ...]) -> dict[str, Tree]:
        held = {name: getattr(self, name) for name in names}
        return dict(jax.tree.map(lambda variable: variable[...], held, is_leaf=_is_variable))


def _as_variables(kind: Callable[..., object], tree: Tree) -> Tree:
    """Linen keeps the names of a weight's axes in a box around it, and NNX in the variable."""
    from flax.linen import Partitioned

    def convert(node: Tree) -> Tree:
        if isinstance(node, Partitioned):
            return jax.tree.map(lambda x: kind(x, out_sharding=node.names), node)
        return kind(node)

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Partitioned))


def _is_sown(collection: Tree) -> bool:
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: type(node) is tuple)
    return all(type(leaf) is tuple for leaf in leaves)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _assign(variable: "nnx.Variable[jax.Array]", value: jax.Array) -> None:
    variable[...] = value
