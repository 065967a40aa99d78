"""Requests to S3: to the bucket's own region, with bounded retries, and errors as `OSError`."""

import errno
import re
from collections.abc import Callable
from typing import Any, TypeVar

from jaxresume.errors import MissingHere, Refused
from jaxresume.storage import guards, retries
from jaxresume.storage.s3 import account
from jaxresume.storage.service import Conflict
from jaxresume.storage.store import Limits

T = TypeVar("T")

SCHEME = "s3://"
USUAL = Limits()
# How long a request that keeps failing is tried again, counted from its first failure.
RETRY_SECONDS = 60.0

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]+[a-z0-9]")
# These come with a status that is otherwise final, or with 200 after a copy that failed midway.
_RETRYABLE_CODES = (
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
)
_BAD_CREDENTIALS_CODES = (
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
)


class Unsupported(OSError):
    """The server says that it does not have a feature which the request needs."""


def split(url: str) -> tuple[str, str]:
    name, _, key = url.removeprefix(SCHEME).partition("/")
    if not _BUCKET_NAME.fullmatch(name):
        raise Refused(f"Cannot use {url}: {name!r} is not a bucket name. Write s3://bucket/path.")
    return name, key


def target(url: str) -> dict[str, str]:
    """The arguments by which botocore names an object."""
    name, key = split(url)
    return {"Bucket": name, "Key": key}


def request(url: str, send: Callable[[Any], T], limits: Limits = USUAL) -> T:
    """The result of `send(client)`, which must be safe to repeat: a reply may be lost."""
    seconds = RETRY_SECONDS if limits.retry_timeout is None else limits.retry_timeout

    def once() -> T:
        return send(_connect(split(url)[0], limits.timeout))

    try:
        return retries.with_backoff(url, once, seconds, _is_retryable, _cause)
    except Exception as error:
        _raise_translated(error, url)
        raise


def change(url: str, send: Callable[[Any], T], limits: Limits = USUAL) -> T:
    """A `request` that changes an object. Each try needs the right to write there."""

    def guarded(s3: Any) -> T:
        guards.check(url)
        return send(s3)

    return request(url, guarded, limits)


def _connect(name: str, timeout: float) -> Any:
    user = account.current()
    if name not in user.bucket_regions:
        found = _ask_for_region(user.client(user.region, timeout), name)
        user.bucket_regions[name] = found or user.region
    return user.client(user.bucket_regions[name], timeout)


def _ask_for_region(s3: Any, name: str) -> str | None:
    """The bucket's region. S3 names it even if it denies the request, as under a folder policy."""
    from botocore.exceptions import ClientError

    try:
        reply = s3.head_bucket(Bucket=name)
    except ClientError as error:
        if status(error) == 404:
            raise _no_bucket(name) from None
        if _is_retryable(error) or error.operation_name != "HeadBucket":
            raise
        reply = error.response
    region: str | None = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def status(error: Exception) -> int | None:
    """The HTTP status, if the server has answered."""
    return _reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]


def _code(error: Exception) -> str:
    return str(_reply(error).get("Error", {}).get("Code") or "")


def _reply(error: Exception) -> dict[str, Any]:
    from botocore.exceptions import ClientError

    return dict(error.response) if isinstance(error, ClientError) else {}


def _is_retryable(error: Exception) -> bool:
    from botocore import exceptions, parsers
    from urllib3.exceptions import HTTPError

    if number := status(error):
        # 409 says that another request for the object was under way. The next try settles it.
        retryable = number in (408, 409, 429) or (number >= 500 and number != 501)
        return retryable or _code(error) in _RETRYABLE_CODES
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    if isinstance(error, exceptions.CredentialRetrievalError):
        return str(error.kwargs["provider"]) in ("container-role", "iam-role")
    on_the_wire = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        exceptions.FlexibleChecksumError,
        parsers.ResponseParserError,
    )
    return isinstance(error, (*on_the_wire, HTTPError))


def _raise_translated(error: Exception, url: str) -> None:
    from botocore.exceptions import ParamValidationError, SSLError

    number, code = status(error), _code(error)
    if isinstance(error, SSLError):
        advice = "For a private certificate authority, set AWS_CA_BUNDLE"
        raise OSError(errno.EIO, f"{_cause(error)}. {advice}", url) from error
    if isinstance(error, ParamValidationError):
        raise Refused(f"Cannot use {url}: {_cause(error)}.") from None
    if code in _BAD_CREDENTIALS_CODES or _came_from_renewing_credentials(error):
        raise _no_credentials(url, _cause(error)) from None
    if number == 401 or (number == 403 and not account.current().source):
        found = _cause(error) if account.current().source else "none were found"
        raise _no_credentials(url, f"{found}, and the bucket is not public") from None
    if code == "NoSuchBucket":
        raise _no_bucket(split(url)[0]) from None
    if number == 404:
        raise FileNotFoundError(errno.ENOENT, "No such object", url) from error
    if number == 412:
        raise Conflict(errno.EEXIST, "another writer has changed it", url) from error
    if number == 501 or code == "NotImplemented":
        raise Unsupported(errno.ENOTSUP, _cause(error), url) from error
    if number is not None:
        raise OSError(errno.EACCES if number == 403 else errno.EIO, _cause(error), url) from error


def _came_from_renewing_credentials(error: Exception) -> bool:
    """Whether botocore raised the error while it renewed the credentials during a request."""
    from botocore.exceptions import BotoCoreError

    # A missing token file or program must never be taken for a missing object.
    return (
        isinstance(error, BotoCoreError | FileNotFoundError)
        or str(getattr(error, "operation_name", "")).startswith(("AssumeRole", "GetRole"))
        or (isinstance(error, RuntimeError) and "still expired" in str(error))
    )


def _cause(error: Exception) -> str:
    if number := status(error):
        code, said = _code(error), _reply(error).get("Error", {}).get("Message") or ""
        parts = [f"HTTP {number}", "" if code.isdecimal() else code, said.rstrip(".")]
        return ", ".join(filter(None, parts))
    return str(error)[:400].rstrip(". ") or type(error).__name__


def _no_credentials(url: str, cause: str) -> MissingHere:
    return MissingHere(
        f"There are no usable AWS credentials for {SCHEME}{split(url)[0]}: {cause}. "
        f"{account.HOW_TO_GET_CREDENTIALS}"
    )


def _no_bucket(name: str) -> Refused:
    user = account.current()
    endpoint = user.client(user.region, USUAL.timeout).meta.endpoint_url
    return Refused(
        f"There is no bucket {SCHEME}{name} at {endpoint}. Check its name and AWS_ENDPOINT_URL, "
        f"or create it: aws s3 mb {SCHEME}{name}"
    )
