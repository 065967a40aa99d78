"""JAX's persistent compilation cache, switched on so that a relaunch does not compile again."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxresume.messages import log

_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.-]+)'")


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """A cache that the user has set up is used as it is."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = home / "jaxresume" / "xla"
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _switch_on(folder)
    ours = jax.config.values["jax_compilation_cache_dir"] == str(folder)
    show = warnings.showwarning

    def mend(message: Warning | str, *details: Any, **more: Any) -> None:
        # JAX writes entries in place and never again, so one torn by a kill would stay for good.
        trouble = _TROUBLE.match(str(message))
        if not (ours and trouble):
            return show(message, *details, **more)
        log.info(f"the compilation cache is passed over this time: {message}")
        for entry in folder.glob(f"{trouble[2]}*"):
            with contextlib.suppress(OSError):
                entry.unlink()
        return None

    warnings.showwarning = mend
    try:
        yield
    finally:
        warnings.showwarning = show


def _switch_on(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning(f"Compiled steps are not cached: {folder}: {error.strerror}.")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    compilation_cache.reset_cache()  # JAX looks for a cache once, at its first compilation.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
