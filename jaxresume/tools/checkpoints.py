"""List the checkpoints at a path."""

from jaxresume.run.checkpoints import Checkpoint, checkpoints

__all__ = ["Checkpoint", "checkpoints"]
