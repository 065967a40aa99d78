"""Work that the `train` command starts on other cores while it imports the trainer.

This only saves time. Errors in the config or the run are ignored here, and reported later.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

from jaxresume import allocator
from jaxresume.checkpoint.folder import Folder
from jaxresume.config.load import load
from jaxresume.errors import Error
from jaxresume.storage import files, inputs
from jaxresume.storage.files import Path

# With several hosts, each may have memory only for its own share of the state.
_FIRST_HOSTS_ARRAYS = "state/ocdbt.process_0"


def find_run(config: str, overrides: list[str]) -> Path | None:
    """The run's directory. None if the config is invalid, or can be read only once (a pipe)."""
    with contextlib.suppress(Error):
        if inputs.can_be_read_twice(os.path.expanduser(config)):
            return files.resolve(load(config, overrides).run_dir)
    return None


@contextlib.contextmanager
def importing(run: Path | None) -> Iterator[None]:
    """While the block runs, prepare memory for the restored state and for the first step."""
    gc.disable()  # Garbage collection during the imports costs a second and frees little.
    try:
        with allocator.touching_ahead(_checkpoint_bytes(run)):
            yield
    finally:
        gc.freeze()
        gc.enable()


def _checkpoint_bytes(run: Path | None) -> int:
    """One host's share of the newest checkpoint. 0 in a bucket, where a listing is too slow."""
    with contextlib.suppress(Error):
        if run and os.path.isdir(run):
            folder = Folder(run / "checkpoints")
            if steps := folder.steps():
                return sum(files.sizes(folder.of(steps[-1]) / _FIRST_HOSTS_ARRAYS).values())
    return 0
