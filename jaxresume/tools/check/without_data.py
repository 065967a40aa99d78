"""The parts of a launch that can still be checked when its data or its run is out of reach."""

import contextlib

import jax
from jax.sharding import Mesh

from jaxresume.config.schema import Config
from jaxresume.dry_run import CannotCheck
from jaxresume.errors import MissingHere
from jaxresume.tasks import find
from jaxresume.training import groups, mesh, program


def check(config: Config) -> Mesh:
    """The task's and the optimizer's arguments, the mesh and the batch. Returns the mesh."""
    # If the task's own code cannot be loaded here, the caller has already reported that.
    with contextlib.suppress(CannotCheck, MissingHere, ImportError):
        find.task_arguments(config, find.find_family(config.task.name))
    grid = mesh.build(config.mesh, jax.devices())
    program.reduction_for(config, grid)
    if config.task.name in find.BUILT_IN:  # Any other task may bring its own optimizer.
        groups.check_keys(config.optimizer)
    return grid
