"""Tell TensorStore and obstore how to reach a bucket, so that all clients do it in the same way.

Each has rules of its own for finding credentials, regions and endpoints. None of those is used.
"""

import datetime
import os
import pathlib
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxresume.storage.s3 import account, client, relay
from jaxresume.storage.store import Retries

if TYPE_CHECKING:
    from obstore.store import S3Credential, S3Store

# TensorStore and obstore know these by the region, and pick the best form of address for them.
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


def object_store(url: str, **options: Any) -> "tuple[S3Store, str]":
    """A new obstore client for the bucket, and the object's key. `options` are its arguments."""
    from obstore.store import S3Store

    (name, key), address, user = client.split(url), _address(url), account.current()

    def credentials() -> "S3Credential":
        keys = user.keys()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + relay.TRUSTED_FOR,
        }

    connection: dict[str, object] = {"allow_http": True, "timeout": f"{client.USUAL.timeout:.0f}s"}
    if user.ca_bundle:
        connection["root_certificate"] = pathlib.Path(user.ca_bundle).read_bytes()
    options["client_options"] = connection | options.get("client_options", {})
    options |= {"credential_provider": credentials} if user.source else {"skip_signature": True}
    # Always given, or obstore would take one from a variable that the AWS CLI does not read.
    endpoint = address.endpoint or f"https://s3.{address.region}.amazonaws.com"
    options |= {"aws_endpoint_url_s3": endpoint, "region": address.region}
    return S3Store(name, virtual_hosted_style_request=address.names_the_bucket, **options), key


def _address(url: str) -> _Address:
    settings = client.request(url, lambda s3: s3.meta)
    endpoint = settings.endpoint_url.rstrip("/")
    if _AWS_ENDPOINT.fullmatch(endpoint):
        return _Address(settings.region_name, None, False)
    if is_virtual := (settings.config.s3 or {}).get("addressing_style") == "virtual":
        endpoint = endpoint.replace("://", f"://{client.split(url)[0]}.", 1)
    return _Address(settings.region_name, endpoint, is_virtual)
