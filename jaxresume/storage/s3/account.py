"""The user's AWS settings: credentials, region and endpoint, found as the AWS CLI finds them.

botocore reads them, and every other client is told what it found. It is imported on first use, so
a local run never loads it.
"""

import contextlib
import datetime
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxresume.errors import Refused

_CONNECTIONS = 32
HOW_TO_GET_CREDENTIALS = (
    "Run `aws configure` or `aws sso login`, set AWS_PROFILE or AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or give this machine a role."
)


@dataclass(frozen=True)
class Keys:
    access_key: str
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)


class Account:
    """With no credentials, requests are not signed, which is enough for a public bucket."""

    def __init__(self) -> None:
        import botocore.session

        _require_single_lines()
        self._session = botocore.session.Session()
        self._clients: dict[tuple[str, float], Any] = {}
        self._making_a_client = threading.Lock()  # A session is not safe for threads.
        self.bucket_regions: dict[str, str] = {}
        parsers = self._session.get_component("response_parser_factory")
        parsers.set_parser_defaults(timestamp_parser=_parse_time)
        with _usable_settings():
            setting = self._session.get_config_variable
            self.region: str = os.environ.get("AWS_REGION") or setting("region") or "us-east-1"
            self.ca_bundle: str | None = setting("ca_bundle")
            self._session.set_config_variable("region", self.region)
            self._credentials = self._session.get_credentials()

    @property
    def source(self) -> str | None:
        """Where the credentials came from, by botocore's name for it. None if there are none."""
        return self._credentials and str(self._credentials.method)

    def keys(self) -> Keys:
        """The current keys. Temporary ones are renewed at least ten minutes before they expire."""
        frozen = self._credentials.get_frozen_credentials()
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    def client(self, region: str, timeout: float) -> Any:
        """A botocore client that tries each request once."""
        from botocore import UNSIGNED
        from botocore.config import Config

        with self._making_a_client, _usable_settings():
            if (region, timeout) not in self._clients:
                config = Config(
                    connect_timeout=timeout,
                    read_timeout=timeout,
                    retries={"mode": "standard", "total_max_attempts": 1},
                    max_pool_connections=_CONNECTIONS,
                    signature_version="s3v4" if self.source else UNSIGNED,
                    # Many other providers refuse AWS's newer checksums. Uploads carry an MD5.
                    request_checksum_calculation="when_required",
                )
                made = self._session.create_client("s3", region, config=config)
                self._clients[region, timeout] = made
            return self._clients[region, timeout]


def current() -> Account:
    """This process's account. It is made again after a fork, or a change to an AWS variable."""
    return _account(frozenset(x for x in os.environ.items() if x[0].startswith("AWS_")))


@functools.lru_cache(maxsize=1)
def _account(variables: frozenset[tuple[str, str]]) -> Account:
    return Account()


def _require_single_lines() -> None:
    """Refuse a line break in an AWS variable. A secret that came from a file often ends in one."""
    for name, value in os.environ.items():
        if name.startswith("AWS_") and ("\n" in value or "\r" in value):
            raise Refused(f"The variable {name} holds a line break. Take it out.")


@contextlib.contextmanager
def _usable_settings() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError

    try:
        yield
    except (BotoCoreError, OSError, ValueError) as error:
        form = " It must begin with https:// or http://." * ("Invalid endpoint" in str(error))
        raise Refused(
            f"The AWS settings for s3:// paths cannot be used: {str(error).strip().rstrip('.')}."
            f"{form} Check the AWS_ variables and the files in ~/.aws."
        ) from None


def _parse_time(text: str) -> datetime.datetime:
    """Parse a timestamp quickly. botocore's own parser takes most of the time of a long listing."""
    from botocore.utils import parse_timestamp

    with contextlib.suppress(ValueError, TypeError):
        if (parsed := datetime.datetime.fromisoformat(text)).tzinfo:
            return parsed
    fallback: datetime.datetime = parse_timestamp(text)
    return fallback


os.register_at_fork(after_in_child=_account.cache_clear)
