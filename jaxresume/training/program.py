"""A task and a config, put together as the compiled functions that a run calls."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxresume.checkpoint.leaves import Tree, named, total_bytes
from jaxresume.config.schema import Config
from jaxresume.data.pytrees import count_rows
from jaxresume.run.placing import Batch
from jaxresume.training import axes, flops, groups, hardware, mesh, optimizer, randomness, subtrees
from jaxresume.training.evaluation import EvalStep
from jaxresume.training.model import ModelDef
from jaxresume.training.passes import Forward
from jaxresume.training.reduction import Accumulate, Reduction, TreeReduce, require_fit
from jaxresume.training.step import State, TrainStep, initial_state
from jaxresume.training.task import Task
from jaxresume.training.weights import weights_to_use


def reduction_for(config: Config, grid: Mesh) -> Reduction:
    """How a batch is spread over the devices. It is refused if it does not divide."""
    size = config.train.microbatch_size
    reduction: Reduction = (
        TreeReduce(grid, size, config.train.reduction_version)
        if size and config.train.fixed_reduction
        else Accumulate(grid, size)
    )
    require_fit(reduction, config.data)
    return reduction


class Program:
    """A run's compiled functions: the initial state, the train step and the evaluation step.

    `frozen` has the names of the state's leaves that no step changes, such as `params/w`.
    """

    def __init__(self, task: Task, config: Config, devices: list[jax.Device]) -> None:
        self._task, self._config, self._platform = task, config, devices[0].platform
        self._mesh = grid = mesh.build(config.mesh, devices)
        self.batch_sharding = mesh.for_batch(grid)
        self._everywhere = NamedSharding(grid, PartitionSpec())
        self._reduce = reduction_for(config, grid)
        self.forward = Forward(task, self._model_def(jnp.dtype(config.train.precision)))
        own = task.optimizer is not None
        self.groups = None if own else groups.divide(config.optimizer, self.forward.model_def)
        # The optimizer's state does not depend on the schedule's length, which is not known yet.
        any_optimizer = self.optimizer_for(optimizer.schedule(config.optimizer, 1), trial=True)
        make = functools.partial(initial_state, self.forward, any_optimizer, config)
        shapes = jax.eval_shape(make)
        model_def = self.forward.model_def
        frozen = subtrees.select(shapes["params"], model_def.tuning.frozen.__contains__)
        self.frozen = [*named({"params": frozen})]
        trained = model_def.tuning.trained(shapes["params"])
        self._reduce.check_update(any_optimizer.update, trained, shapes["optimizer"], trained)
        self._shardings = mesh.for_state(shapes, grid, model_def.axes, self._reduce.smallest_shard)
        self.abstract_state = jax.tree.map(
            lambda leaf, sharding: leaf.update(sharding=sharding), shapes, self._shardings
        )
        self.initial_state = self._jit(make, self._shardings)
        self.eval_step = self._jit(EvalStep(self.forward, config, self._reduce), self._everywhere)
        self._train_steps: dict[int, jax.stages.Wrapped] = {}

    def train_step(self, last_step: int) -> jax.stages.Wrapped:
        """The same function for the same last step, so that JAX traces and compiles it once."""
        if last_step not in self._train_steps:
            self._train_steps[last_step] = self._new_train_step(last_step)
        return self._train_steps[last_step]

    def compile_train_step(self, state: State, batch: Batch, last_step: int | None) -> None:
        """Compile the step ahead of its first call. `state` needs only shapes and shardings."""
        self.train_step(last_step or 1).trace(state, batch).lower().compile()

    def _new_train_step(self, last_step: int) -> jax.stages.Wrapped:
        config, own = self._config, self._task.optimizer
        rate = optimizer.schedule(config.optimizer, last_step)
        step = TrainStep(
            self.forward,
            self.optimizer_for(rate, trial=False),
            None if hasattr(own, "update") else rate,
            config,
            self._reduce,
        )
        return self._jit(step, (self._shardings, self._everywhere), donate=(0,))

    def with_new_optimizer(self, state: State) -> State:
        """Initialise the optimizer again, after weights were loaded."""
        # Some optimizers keep a copy of the weights that they began with.
        jax.tree.map(lambda leaf: leaf.delete(), state["optimizer"])
        trained = self.forward.model_def.tuning.trained(state["params"])
        init = self.optimizer_for(optimizer.schedule(self._config.optimizer, 1), trial=False).init
        return {**state, "optimizer": self._jit(init, self._shardings["optimizer"])(trained)}

    def metrics(self, batch: Batch) -> list[str]:
        """The names of the metrics that an evaluation gives."""
        weights = jax.eval_shape(weights_to_use, self.abstract_state)
        return list(self.eval_step.trace(*weights, batch, np.int32(0)).out_info)

    def flops_per_example(self, batch: Batch) -> float:
        """The FLOPs of training on one example, not counting rematerialisation."""
        forward = self._task.flops_per_example
        if forward is None:
            weights = jax.eval_shape(weights_to_use, self.abstract_state)
            key = randomness.for_init(self._config.seed)
            traced = jax.make_jaxpr(functools.partial(self.forward, training=True))
            forward = flops.count(traced(*weights, batch, key).jaxpr) / count_rows(batch)
        # The backward pass costs as much for the activations, and again for each trained weight.
        params = self.abstract_state["params"]
        trained = self.forward.model_def.tuning.trained(params)
        return forward * (2 + total_bytes(trained) / total_bytes(params))

    def model(self, state: State) -> nnx.Module:
        """The model with these weights, in float32 and set up for inference."""
        key = randomness.for_init(self._config.seed)
        return self._model_def(jnp.float32).assemble(*weights_to_use(state), key, training=False)

    def _model_def(self, dtype: DTypeLike) -> ModelDef:
        train = self._config.train
        return ModelDef(self._task.model, dtype, train.lora, train.freeze)

    def optimizer_for(self, rate: optimizer.Schedule, trial: bool) -> optimizer.Optimizer:
        own, model_def = self._task.optimizer, self.forward.model_def
        if self.groups:
            return self.groups.optimizer(rate, trial)
        built = optimizer.build(self._config.optimizer, rate, own)
        if not model_def.tuning.frozen:
            return built
        return optimizer.with_every_layer(built, model_def.layers)

    def _jit(
        self, function: Callable[..., Tree], out_shardings: Tree, donate: tuple[int, ...] = ()
    ) -> jax.stages.Wrapped:
        flags = hardware.compiler_options(self._config, self._platform)
        on_mesh = axes.on(self._mesh)(function)
        return jax.jit(
            on_mesh, compiler_options=flags, out_shardings=out_shardings, donate_argnums=donate
        )
