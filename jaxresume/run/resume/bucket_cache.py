"""JAX's compilation cache in a bucket that JAX cannot reach by itself."""

import jax

from jaxresume.messages import log
from jaxresume.storage import files


class BucketCache:
    """The same files as JAX's own cache has. JAX turns each failure here into a warning."""

    def __init__(self, folder: files.Path) -> None:
        self._path = files.store_for(folder).literal(folder)  # JAX's name for it
        if jax.config.values["jax_compilation_cache_max_size"] != -1:
            log.warning(
                f"jax_compilation_cache_max_size has no effect in {folder}. To limit the cache, "
                "give the bucket a lifecycle rule."
            )

    def get(self, key: str) -> bytes | None:
        return files.read(self._path / f"{key}-cache")

    def put(self, key: str, value: bytes) -> None:
        files.write(self._path / f"{key}-cache", value)


def open_if_needed(path: str) -> tuple[BucketCache, str] | None:
    """None where JAX's own cache works."""
    if files.store_for(path).kvstore(path) is None:
        return None
    return BucketCache(files.resolve(path)), path
