"""What the `train` command begins on other cores while it imports the trainer.

Nothing here decides anything. What is wrong with the config or the run is reported later.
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

# A host of many may have room for its share of the state, and not for the whole.
_FIRST_HOSTS_ARRAYS = "state/ocdbt.process_0"


def find_run(config: str, overrides: list[str]) -> Path | None:
    """The run's directory, if the config can be read now and again later."""
    with contextlib.suppress(Error):
        if inputs.can_be_read_twice(os.path.expanduser(config)):
            return files.resolve(load(config, overrides).run_dir)
    return None


@contextlib.contextmanager
def importing(run: Path | None) -> Iterator[None]:
    """Inside, memory is made ready for the state that will be restored, and for its step."""
    gc.disable()  # The imports make objects that last, and searching them costs a second.
    try:
        with allocator.touching_ahead(_checkpoint_bytes(run)):
            yield
    finally:
        gc.freeze()
        gc.enable()


def _checkpoint_bytes(run: Path | None) -> int:
    """One host's share of the newest checkpoint. To ask a bucket would cost more than it gains."""
    with contextlib.suppress(Error):
        if run and os.path.isdir(run):
            folder = Folder(run / "checkpoints")
            if steps := folder.steps():
                return sum(files.sizes(folder.of(steps[-1]) / _FIRST_HOSTS_ARRAYS).values())
    return 0
