"""Tell TensorStore how to reach a bucket, so that it does so in the same way as botocore.

Its own rules for finding credentials, regions and endpoints are not used.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

from jaxresume.storage.s3 import account, client, relay
from jaxresume.storage.store import Retries

# TensorStore knows these by the region, and picks the best form of address for them.
_AWS_ENDPOINT = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")


@dataclass(frozen=True)
class _Address:
    region: str
    endpoint: str | None
    names_the_bucket: bool  # The endpoint's host begins with the bucket's name.


def limit_libraries() -> Retries:
    if ca_bundle := account.current().ca_bundle:
        os.environ.setdefault("TENSORSTORE_CA_BUNDLE", ca_bundle)
    return Retries("s3_request_retries", "/tensorstore/kvstore/s3/retries", client.RETRY_SECONDS)


def kvstore(url: str) -> dict[str, Any]:
    (name, key), address, user = client.split(url), _address(url), account.current()
    if user.source in (None, "env"):
        credentials = {"type": "environment" if user.source else "anonymous"}
    else:
        endpoint, token_file = relay.start(user)
        credentials = {"type": "ecs", "endpoint": endpoint, "auth_token_file": token_file}
    return {
        "driver": "s3",
        "bucket": "" if address.names_the_bucket else name,
        "path": key,
        "aws_region": address.region,
        "aws_credentials": credentials,
        "use_conditional_write": True,
        **({"endpoint": address.endpoint} if address.endpoint else {}),
    }


def _address(url: str) -> _Address:
    settings = client.request(url, lambda s3: s3.meta)
    endpoint = settings.endpoint_url.rstrip("/")
    if _AWS_ENDPOINT.fullmatch(endpoint):
        return _Address(settings.region_name, None, False)
    if is_virtual := (settings.config.s3 or {}).get("addressing_style") == "virtual":
        endpoint = endpoint.replace("://", f"://{client.split(url)[0]}.", 1)
    return _Address(settings.region_name, endpoint, is_virtual)
