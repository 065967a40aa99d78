"""The model at a kept step, on this machine's devices. The run is only read, with no lock."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
from jax.extend.core import Var

from jaxresume import hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.reading import read
from jaxresume.config.schema import Config, MeshConfig
from jaxresume.errors import Refused
from jaxresume.run.checkpoints import StepChoice, choose, despite_pruning, reading
from jaxresume.storage import files
from jaxresume.storage.files import PathLike
from jaxresume.tools import recorded_config
from jaxresume.tools.trying.kept import KeptStep, describe, is_given
from jaxresume.tools.trying.task import open_task
from jaxresume.training import hardware
from jaxresume.training.program import Program
from jaxresume.training.step import State
from jaxresume.training.task import Task
from jaxresume.training.weights import weights_to_use


@dataclass(frozen=True)
class Built:
    """A step's task and program. It has no weights yet."""

    kept: KeptStep
    config: Config
    task: Task
    program: Program

    @contextlib.contextmanager
    def in_launch_folder(self) -> Iterator[None]:
        """Change to the folder where the run was launched, for the task's own relative paths."""
        with _in_working_directory(self.kept):
            yield


def build(kept: KeptStep, config: Config, overrides: Sequence[str], replicas: bool = True) -> Built:
    """Open the task and build its program. `config` already has the `overrides` applied.

    With `replicas=False` the mesh has no data axis, so each weight is in memory only once.
    """
    devices = jax.devices()
    if not is_given(overrides, "mesh"):
        recorded = kept.attempt.conditions.environment["mesh"]
        sizes = fitted_mesh(recorded if replicas else {**recorded, "data": 1}, len(devices))
        config = config.model_copy(update={"mesh": MeshConfig(**sizes)})
        devices = devices[: math.prod(sizes.values())]
    with _in_working_directory(kept):
        task = open_task(kept, config, needs_training_data=is_given(overrides, "data.train"))
        return Built(kept, config, task, Program(task, config, devices))


def fitted_mesh(recorded: dict[str, int], devices: int) -> dict[str, int]:
    """The largest part of the run's mesh that fits on this many devices."""
    # Each new size divides the old size, so it divides every batch and weight that the old one did.
    sizes = {}
    for axis in ("tensor", "fsdp", "data"):  # The axes that save memory come first.
        size = recorded.get(axis, 1)
        sizes[axis] = max(part for part in range(1, devices + 1) if size % part == 0)
        devices //= sizes[axis]
    return sizes


def load(
    run: PathLike, step: StepChoice, prepare: Callable[[KeptStep], Built]
) -> tuple[Built, State]:
    """Build a step's model, and read and verify the weights that inference needs.

    The state's other leaves are only shapes. `prepare` calls `build`, and makes its own checks
    before any weight is read.
    """
    by_attempt: dict[int, tuple[Built, list[str]]] = {}

    def chosen() -> KeptStep:
        path = hosts.on_first("choose the step", lambda: str(choose(run, step)))
        return describe(files.resolve(path))

    def attempt() -> tuple[Built, State]:
        # Building takes seconds, and a live run may prune the step meanwhile. So choose it again.
        while (kept := chosen()).attempt.number not in by_attempt:
            built = prepare(kept)
            by_attempt[kept.attempt.number] = built, _needed(built.program.abstract_state)
        built, names = by_attempt[kept.attempt.number]
        return replace(built, kept=kept), _read(kept, built.program.abstract_state, names)

    return despite_pruning(attempt)


def memory_explained(advice: str) -> contextlib.AbstractContextManager[None]:
    beside_a_run = "If a live run holds the device, set JAX_PLATFORMS=cpu."
    return hardware.memory_explained(f"{advice} {beside_a_run}")


def _needed(state: State) -> list[str]:
    """The leaves that `weights_to_use` reads: no moments, and no weight that has an average."""
    jaxpr = jax.make_jaxpr(weights_to_use)(state).jaxpr
    operands = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    used = {x for x in operands if isinstance(x, Var)}
    return [name for name, x in zip(leaves.named(state), jaxpr.invars, strict=True) if x in used]


def _read(kept: KeptStep, state: State, names: list[str]) -> State:
    described = leaves.named(state)
    _require_fit(kept, described, names)
    like = {name: described[name] for name in names}
    with reading(kept.path):
        shardings = {name: leaf.sharding for name, leaf in like.items()}
        values = read.restore(kept.path, kept.saved, like, shardings)
    loaded: State = leaves.map_named(values.get, state)
    return loaded


def _require_fit(
    kept: KeptStep, described: dict[str, jax.ShapeDtypeStruct], names: list[str]
) -> None:
    stored = kept.saved.leaves
    weights = [name for name in stored if name.startswith(("params/", "model_state/"))]
    for name in dict.fromkeys([*names, *weights]):
        here = list(described[name].shape) if name in described else "missing"
        there = list(stored[name].shape) if name in stored else "missing"
        if here != there:
            raise Refused(
                f"The task does not build the model of {kept.path}: {name} is {there} in the "
                f"checkpoint, and {here} in the model. Name the code and the data that the run "
                "had, with task.name=FILE:FUNCTION and data.train=PATH, or give the size as "
                "task.KEY=VALUE."
            )


@contextlib.contextmanager
def _in_working_directory(kept: KeptStep) -> Iterator[None]:
    folder = recorded_config.working_directory(kept.directory, kept.attempt)
    sys.path.insert(0, folder)
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path.remove(folder)
