"""The connection to Cloud Storage: credentials, bounded retries, and errors as `OSError`.

The libraries are imported on first use, so a local run never loads them.
"""

import email.utils
import errno
import functools
import os
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from jaxresume.errors import MissingHere, Refused
from jaxresume.storage import retries
from jaxresume.storage.service import Conflict
from jaxresume.storage.store import Retries

T = TypeVar("T")

SCHEME = "gs://"
_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]+[a-z0-9]")

# How long a request that keeps failing is tried again, counted from its first failure.
RETRY_SECONDS = 60.0
# gcsfs tries six times, and writes only small files.
_GCSFS_SILENCE_SECONDS = 15

_latest = threading.local()


def split(url: str) -> tuple[str, str]:
    name, _, key = url.removeprefix(SCHEME).partition("/")
    if not _BUCKET_NAME.fullmatch(name):
        raise Refused(f"Cannot use {url}: {name!r} is not a bucket name. Write gs://bucket/path.")
    return name, key


@functools.cache
def connect() -> Any:
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud.storage import Client

    try:
        client = Client(project=None)
    except DefaultCredentialsError as error:
        raise _no_credentials(error) from None
    client._http.hooks["response"].append(_note_date)
    return client


def prepare_for_orbax() -> None:
    """Turn off the listing cache of Orbax's gcsfs, which would hide what other hosts write."""
    connect()  # First, since gcsfs goes on anonymously when it finds no credentials.
    cache = orbax_file_system().dircache
    cache.use_listings_cache = False
    cache.clear()


def limit_libraries() -> Retries:
    """Make Orbax's own requests time out, and say how to bound those of TensorStore."""
    import aiohttp

    orbax_file_system().requests_timeout = aiohttp.ClientTimeout(
        sock_connect=_GCSFS_SILENCE_SECONDS, sock_read=_GCSFS_SILENCE_SECONDS
    )
    return Retries("gcs_request_retries", "/tensorstore/kvstore/gcs/retries", RETRY_SECONDS)


def orbax_file_system() -> Any:
    """The gcsfs instance through which Orbax sees a bucket."""
    from etils.epath import backend

    return backend.fsspec_backend.fs("gs://")


def store_time() -> float | None:
    """What the store's own clock said in the last answer to this thread."""
    date = getattr(_latest, "date", None)
    return email.utils.parsedate_to_datetime(date).timestamp() if date else None


def request(url: str, send: Callable[[], T], retry_timeout: float | None = None) -> T:
    """The result of `send`, which must be safe to repeat: a reply may be lost on its way."""
    retry_timeout = RETRY_SECONDS if retry_timeout is None else retry_timeout
    try:
        return retries.with_backoff(url, send, retry_timeout, _is_retryable, _cause)
    except Exception as error:
        _raise_translated(error, url)
        raise


def _status(error: BaseException) -> int | None:
    from google.api_core.exceptions import GoogleAPICallError

    return int(error.code or 0) if isinstance(error, GoogleAPICallError) else None


def _is_retryable(error: BaseException) -> bool:
    from http.client import HTTPException

    from google.auth.exceptions import RefreshError, TransportError
    from google.cloud.storage.exceptions import DataCorruption
    from requests import RequestException
    from urllib3.exceptions import HTTPError

    if status := _status(error):
        return status in (408, 429) or status >= 500
    if isinstance(error, RefreshError):
        return bool(error.retryable) or isinstance(error.__cause__, TransportError)
    on_the_wire = (ConnectionError, HTTPException, HTTPError, RequestException, TransportError)
    return isinstance(error, (*on_the_wire, DataCorruption))


def _raise_translated(error: Exception, url: str) -> None:
    from google.auth.exceptions import GoogleAuthError

    status = _status(error)
    if status == 401 or isinstance(error, GoogleAuthError):
        raise _no_credentials(error) from None
    if status == 404:
        raise FileNotFoundError(errno.ENOENT, "No such object", url) from error
    if status == 412:
        raise Conflict(errno.EEXIST, "another writer has changed it", url) from error
    if status is not None:
        raise OSError(errno.EIO, _cause(error), url) from error


def _cause(error: Exception) -> str:
    if status := _status(error):
        response = getattr(error, "response", None)
        try:
            said = response.json()["error"]["message"]  # type: ignore[union-attr]
        except (AttributeError, KeyError, TypeError, ValueError):
            said = getattr(response, "reason", error)
        return f"HTTP {status}, {str(said).rstrip('.')}"
    return str(error)[:400] or type(error).__name__


def _no_credentials(error: Exception) -> MissingHere:
    return MissingHere(
        f"There are no usable Google Cloud credentials for gs:// paths: "
        f"{_cause(error).split('. ')[0].rstrip('.')}. Run `gcloud auth application-default login`, "
        "set GOOGLE_APPLICATION_CREDENTIALS, or give this machine a service account."
    )


def _note_date(response: Any, **_: object) -> None:
    _latest.date = response.headers.get("Date")


# A forked worker must not talk over its parent's connections.
os.register_at_fork(after_in_child=connect.cache_clear)
