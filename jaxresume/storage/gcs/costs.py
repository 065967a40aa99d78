"""Settings of a bucket under which a checkpoint still costs money after it is deleted."""

from typing import Any

from jaxresume.messages import log
from jaxresume.storage.gcs import client

_TIMEOUT_SECONDS = 5.0
_SECONDS_IN_A_DAY = 86400
_LEAST_DAYS_BILLED = {"NEARLINE": 30, "COLDLINE": 90, "ARCHIVE": 365}


def warn_of_billed_deletions(url: str) -> None:
    name = client.split(url)[0]
    root = f"{client.SCHEME}{name}"

    def send() -> Any:
        return client.connect().get_bucket(name, retry=None, timeout=_TIMEOUT_SECONDS)

    try:
        settings = client.request(root, send, _TIMEOUT_SECONDS)
    except OSError as error:  # This needs more than the permissions for objects.
        log.info(f"could not see whether {root} has soft delete on: {error.strerror}")
        return
    update = f"gcloud storage buckets update {root}"
    if seconds := settings.soft_delete_policy.retention_duration_seconds:
        log.warning(
            f"{root} has soft delete on, so each deleted checkpoint is billed for "
            f"{seconds / _SECONDS_IN_A_DAY:.0f} more days. To turn it off: "
            f"{update} --clear-soft-delete"
        )
    if settings.versioning_enabled and not list(settings.lifecycle_rules):
        log.warning(
            f"{root} keeps old versions of objects, so each deleted checkpoint is billed with no "
            f"end. To turn that off: {update} --no-versioning"
        )
    if days := _LEAST_DAYS_BILLED.get(settings.storage_class):
        log.warning(
            f"{root} has the storage class {settings.storage_class}, so each checkpoint is billed "
            f"for at least {days} days. To change it: {update} --default-storage-class=STANDARD"
        )
