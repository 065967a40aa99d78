"""A trace of some steps, for TensorBoard's profile plugin or Perfetto."""

import os
import tempfile

import jax

from jaxresume import messages
from jaxresume.messages import log
from jaxresume.storage import files, transfer
from jaxresume.storage.files import Path


class Window:
    """Profiles the given `steps`, and copies the trace to `folder`, which may be in a bucket."""

    def __init__(self, steps: range, folder: Path) -> None:
        self._steps, self._folder = steps, folder
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._traced = (0, 0)

    def before(self, step: int, state: object) -> None:
        """Call this before each step. It starts or stops the profiler when that is due."""
        if self._scratch and step not in self._steps:
            jax.block_until_ready(state)
            self.close()
        elif step in self._steps:
            if not self._scratch:
                jax.block_until_ready(state)
                self._scratch = tempfile.TemporaryDirectory(prefix="jaxresume-profile-")
                jax.profiler.start_trace(self._scratch.name)
            self._traced = (self._traced[0] or step, step)

    def close(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch is None:
            return
        with scratch:
            jax.profiler.stop_trace()
            for name in files.sizes(Path(scratch.name)):
                transfer.copy_file(Path(scratch.name) / name, self._folder / name)
        log.info(f"the profile of {messages.steps(*self._traced)} is in {os.fspath(self._folder)}")
