"""The training state, and the pure function that takes it one step on."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import Config
from jaxresume.run.placing import Batch
from jaxresume.training import randomness, subtrees
from jaxresume.training.microbatches import count_passes
from jaxresume.training.optimizer import Optimizer, Schedule
from jaxresume.training.passes import Forward, Sums
from jaxresume.training.reduction import Reduction, choose

# Plain dicts, so that the names in a checkpoint do not depend on the version of Flax.
State = dict[str, Tree]

WEIGHTS = ("params", "model_state")

_FIRST_SCALE, _LARGEST_SCALE = 2.0**15, 2.0**24
_STEPS_UNTIL_GROWTH = 2000


def initial_state(forward: Forward, optimizer: Optimizer, config: Config) -> State:
    params, model_state = forward.model_def.initial(randomness.for_init(config.seed))
    trained = forward.model_def.tuning.trained(params)
    state = {
        "params": params,
        "model_state": model_state,
        "optimizer": optimizer.init(trained),
        "step": jnp.int32(0),
        "updates": jnp.int32(0),
    }
    if config.train.ema_decay:
        state["ema"] = jax.tree.map(jnp.zeros_like, trained)
    if config.train.precision == "float16":
        state["loss_scale"] = {"scale": jnp.float32(_FIRST_SCALE), "good_steps": jnp.int32(0)}
    return state


@dataclass(frozen=True, eq=False)
class TrainStep:
    forward: Forward
    optimizer: Optimizer
    rate: Schedule | None  # None where the task's own optimizer decides
    config: Config
    reduce: Reduction

    def __call__(self, state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        """The new state and the step's metrics. Frozen weights are returned unchanged."""
        params = state["params"]
        trained = self.forward.model_def.tuning.trained(params)
        new_state, metrics = self._update({**state, "params": trained}, params, batch)
        return {**new_state, "params": subtrees.overlay(params, new_state["params"])}, metrics

    def _update(
        self, state: State, all_params: Tree, batch: Batch
    ) -> tuple[State, dict[str, jax.Array]]:
        """`state` has only the weights that are trained."""
        step = state["step"] + 1
        scale = state["loss_scale"]["scale"] if "loss_scale" in state else jnp.float32(1)
        gradients, sums, model_state = self._gradients(state, all_params, batch, step, scale)
        gradients = self.reduce.for_norm(gradients)
        norm = optax.tree.norm(gradients)
        if limit := self.config.optimizer.clip_norm:
            shrink = limit / jnp.maximum(norm, limit)
            gradients = jax.tree.map(lambda g: (g * shrink).astype(g.dtype), gradients)
        changes, optimizer = self.optimizer.update(gradients, state["optimizer"], state["params"])
        updated = {
            "params": optax.apply_updates(state["params"], changes),
            "model_state": model_state,
            "optimizer": optimizer,
            "updates": state["updates"] + 1,
        }
        if decay := self.config.train.ema_decay:
            updated["ema"] = _averaged(state["ema"], updated["params"], decay, updated["updates"])
        finite = jnp.isfinite(sums["loss"].total) & jnp.isfinite(norm)
        finite &= _stays_finite(*([tree[key] for key in WEIGHTS] for tree in (state, updated)))
        new_state = {**choose(finite, updated, {key: state[key] for key in updated}), "step": step}

        metrics = {name: value.mean() for name, value in sums.items()}
        metrics |= {"loss_weight": sums["loss"].weight, "skipped": ~finite, "gradient_norm": norm}
        if self.rate:
            metrics["learning_rate"] = self.rate(state["updates"])
        if "loss_scale" in state:
            new_state["loss_scale"] = _next_scale(state["loss_scale"], finite)
            metrics["loss_scale"] = scale
        return new_state, metrics

    def _gradients(
        self, state: State, all_params: Tree, batch: Batch, step: jax.Array, scale: jax.Array
    ) -> tuple[Tree, Sums, Tree]:
        """The gradients of the batch's weighted mean loss, the sums, and the new model state."""
        passes = count_passes(batch, self.config.train.microbatch_size)

        def objective(
            trained: Tree, model_state: Tree, rows: Batch, key: jax.Array
        ) -> tuple[jax.Array, Tree]:
            params = subtrees.overlay(all_params, trained)
            sums, model_state, count = self.forward(params, model_state, rows, key, training=True)
            # Divided as if nothing were masked, which keeps float16 in range; corrected below.
            factor = scale / float(count * passes)
            return sums["loss"].total * factor, (sums, model_state, factor)

        def one(model_state: Tree, rows: Batch, number: jax.Array) -> tuple[Tree, Tree]:
            key = randomness.for_pass(self.config.seed, step, number)
            gradients, (sums, model_state, factor) = jax.grad(objective, has_aux=True)(
                state["params"], model_state, rows, key
            )
            return (gradients, sums, sums["loss"].weight * factor), model_state

        (gradients, sums, weight), model_state = self.reduce(one, state["model_state"], batch)
        correction = 1 / jnp.where(weight == 0, 1, weight)
        return (
            jax.tree.map(lambda g: (g * correction).astype(g.dtype), gradients),
            sums,
            model_state,
        )


def _averaged(ema: Tree, params: Tree, decay: float, updates: jax.Array) -> Tree:
    """The next moving average, with Adam's bias correction: after one update it is `params`."""
    rate = (1 - decay) / -jnp.expm1(updates * math.log(decay))
    return jax.tree.map(
        lambda mean, new: (mean + rate * (new - mean)).astype(new.dtype), ema, params
    )


def _stays_finite(before: Tree, after: Tree) -> jax.Array:
    """Whether every finite value stays finite. A mask, say, may hold infinities on purpose."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    checks = [
        jnp.all(jnp.isfinite(new) | ~jnp.isfinite(old))
        for old, new in pairs
        if jnp.issubdtype(new.dtype, jnp.inexact)
    ]
    return jnp.all(jnp.array(checks, bool))


def _next_scale(current: dict[str, jax.Array], finite: jax.Array) -> dict[str, jax.Array]:
    """Halve after an overflow, double after a long time without one."""
    good_steps = jnp.where(finite, current["good_steps"] + 1, 0)
    grows = good_steps >= _STEPS_UNTIL_GROWTH
    scale = current["scale"] * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
    return {
        "scale": jnp.clip(scale, 1, _LARGEST_SCALE),
        "good_steps": jnp.where(grows, 0, good_steps),
    }
