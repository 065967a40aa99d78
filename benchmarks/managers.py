"""Stock Orbax's manager, with its default compression or without it."""

from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp


def manager(folder: Path, compress: bool, **options: Any) -> ocp.CheckpointManager:
    """Its item `state` takes `PyTreeSave` and `PyTreeRestore`."""
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handler = ocp.PyTreeCheckpointHandler(use_compression=compress)
    for arguments in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        registry.add("state", arguments, handler)
    settings = ocp.CheckpointManagerOptions(**options)
    return ocp.CheckpointManager(folder, options=settings, handler_registry=registry)


def restoring(like: Any) -> ocp.args.PyTreeRestore:
    return ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
