"""Settings of a bucket under which a checkpoint still costs money after it is deleted."""

import contextlib

from jaxresume.messages import log
from jaxresume.storage.s3 import client
from jaxresume.storage.store import Limits

_BRIEFLY = Limits(timeout=5.0, retry_timeout=5.0)


def warn_of_billed_deletions(url: str) -> None:
    name = client.split(url)[0]
    root = f"{client.SCHEME}{name}"
    try:
        versioning = client.request(url, lambda s3: s3.get_bucket_versioning(Bucket=name), _BRIEFLY)
        if versioning.get("Status") != "Enabled" or _expires_old_versions(url, name):
            return
    except OSError as error:  # This needs more than the permissions for objects.
        log.info(f"could not see whether {root} keeps old versions of objects: {error.strerror}")
        return
    log.warning(
        f"{root} keeps old versions of objects, so each deleted checkpoint is billed with no end. "
        "Add a lifecycle rule with NoncurrentVersionExpiration, or turn that off: aws s3api "
        f"put-bucket-versioning --bucket {name} --versioning-configuration Status=Suspended"
    )


def _expires_old_versions(url: str, name: str) -> bool:
    with contextlib.suppress(FileNotFoundError):  # The bucket has no rules.
        rules = client.request(
            url, lambda s3: s3.get_bucket_lifecycle_configuration(Bucket=name), _BRIEFLY
        ).get("Rules", ())
        return any(x["Status"] == "Enabled" and "NoncurrentVersionExpiration" in x for x in rules)
    return False
