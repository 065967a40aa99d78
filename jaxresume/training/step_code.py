"""The trainer's step, traced so that a resume can tell whether the task's code has changed."""

import functools
import hashlib
import importlib.resources
from dataclasses import dataclass

import jax
from jax.stages import Traced

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import Config, MeshConfig
from jaxresume.data.pytrees import count_rows
from jaxresume.run.placing import Batch
from jaxresume.run.resume.step_code import shapes_of
from jaxresume.training import axes, mesh, randomness, subtrees
from jaxresume.training.program import Program
from jaxresume.training.step import State
from jaxresume.training.task import Task


@dataclass(frozen=True)
class TrainerCode:
    """A `StepCode`. The rest of the step follows from the config, whose keys are compared."""

    program: Program
    task: Task
    config: Config

    def whole(self, state: State, batch: Batch, last_step: int | None) -> Traced:
        # JAX keeps this trace, so the first step does not make it again.
        return self.program.train_step(last_step or 1).trace(state, batch)

    def one_pass(self, batch: Batch) -> Batch:
        size = self.config.train.microbatch_size
        if size is None or count_rows(batch) <= size:
            return shapes_of(batch)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]) if x.ndim else (), x.dtype), batch
        )

    def parts(self, state: State, rows: Batch) -> dict[str, Traced]:
        state = shapes_of(state)
        trained = self.program.forward.model_def.tuning.trained(state["params"])
        key = jax.eval_shape(lambda: randomness.for_init(0))
        # On one device, the layers take none of their paths for a divided array.
        with axes.on(mesh.build(MeshConfig(), jax.local_devices()[:1])):
            gradients = jax.jit(jax.grad(self._loss, has_aux=True))
            parts = {"the model or the loss": gradients.trace(trained, state, rows, key)}
            if self.task.optimizer is not None:
                update = jax.jit(self.program.optimizer_for(_any_rate, trial=False).update)
                parts["the task's optimizer"] = update.trace(trained, state["optimizer"], trained)
        return parts

    def traced_with(self, state: State) -> dict[str, str]:
        return {"jaxresume's trainer": _digest_of_the_trainer()}

    def depends_on(self, setting: str) -> bool:
        return setting.startswith("task.") or setting == "train.precision"

    def _loss(
        self, trained: Tree, state: State, rows: Batch, key: jax.Array
    ) -> tuple[jax.Array, Tree]:
        params = subtrees.overlay(state["params"], trained)
        sums, model_state, _ = self.program.forward(
            params, state["model_state"], rows, key, training=True
        )
        return sums["loss"].total, (sums, model_state)


def _any_rate(updates: jax.Array) -> jax.Array:
    """A fixed schedule for the trace, so that a changed rate or limit does not hide an edit."""
    return 1e-3 / (1 + jax.numpy.asarray(updates))


@functools.cache
def _digest_of_the_trainer() -> str:
    """A digest of this package's source, since two checkouts may have one version number."""
    found = importlib.resources.files(__package__).iterdir()
    sources = sorted(file.read_bytes() for file in found if file.name.endswith(".py"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
