"""Which weights of a training state are meant for evaluation and inference."""

import jax
import optax

from jaxresume.checkpoint.leaves import Tree, name_of, named
from jaxresume.training import subtrees
from jaxresume.training.step import State


def weights_to_use(state: State) -> tuple[Tree, Tree]:
    """The parameters and the model's other variables. Averaged ones, where there are any."""
    if "ema" in state:  # It has no copy of the frozen weights.
        return subtrees.overlay(state["params"], state["ema"]), state["model_state"]
    return _with_schedule_free_averages(state), state["model_state"]


def _with_schedule_free_averages(state: State) -> Tree:
    """The parameters, with a schedule-free optimizer's averages in place of its training weights.

    That optimizer may be part of a chain, or update only some of the parameters.
    """
    averages: dict[str, jax.Array] = {}
    params = named(state["params"])
    for part in jax.tree.leaves(state["optimizer"], is_leaf=_is_schedule_free):
        if _is_schedule_free(part):
            own = named(part.z)
            averages |= optax.contrib.schedule_free_eval_params(
                part._replace(z=own), {name: params[name] for name in own}
            )
    return jax.tree.map_with_path(
        lambda path, x: (
            averages[name].astype(x.dtype) if (name := name_of(path)) in averages else x
        ),
        state["params"],
    )


def _is_schedule_free(node: object) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)
