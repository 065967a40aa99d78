"""The folders of a bucket with a hierarchical namespace, which stay when their objects are deleted.

A listing of objects does not show an empty one. Orbax does see it, and refuses to save there.
"""

import contextlib

from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.storage import guards
from jaxresume.storage.gcs import client


def remove_empty(url: str) -> None:
    """Delete the folder and those below it, unless there is an object in them.

    It never deletes an object, so it cannot harm a writer that has taken over.
    """
    store = client.orbax_file_system()
    try:
        if not store.exists(url):
            return
        below = store.find(url, withdirs=True, detail=True)
        if any(entry["type"] != "directory" for entry in below.values()):
            return
        folders = {name.rstrip("/") for name in (url.removeprefix("gs://"), *below)}
        for folder in sorted(folders, reverse=True):  # Each comes before the one that holds it.
            guards.check(url)
            if "/" in folder:  # Otherwise it is the bucket itself.
                with contextlib.suppress(FileNotFoundError):
                    store.rmdir(folder)
    except Error:
        raise
    except Exception as error:  # gcsfs passes on the exceptions of several libraries.
        log.warning(
            f"Could not delete the empty folders in {url}: {error}. Nothing can be saved under "
            "that name while they are there. The permission for it is storage.folders.delete."
        )
