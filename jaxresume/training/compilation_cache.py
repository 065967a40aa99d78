"""JAX's persistent compilation cache, switched on so that a relaunch does not compile again."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.run.resume.compiled import checked_cache, is_checked
from jaxresume.storage import files


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Use the cache that the user has set up, or else one in the user's cache folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None and not is_checked():
        _switch_on(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxresume" / "xla")
    with checked_cache():
        yield


def _switch_on(place: Path) -> None:
    try:
        folder = files.resolve(place)
        os.fspath(folder).encode()  # XLA takes only paths in UTF-8.
        folder.mkdir(parents=True, exist_ok=True)
    except (Error, OSError, UnicodeError) as error:
        log.warning(f"Compiled steps are not cached, since {str(place)!r} cannot be used: {error}")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
