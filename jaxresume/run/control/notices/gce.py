"""Compute Engine's notices: two keys, each watched with a request that waits for its change."""

import urllib.parse
from collections.abc import Mapping

from jaxresume.run.control.notices import metadata
from jaxresume.run.control.notices.source import Source

_WAIT_SECONDS = 10
_MEANINGS: dict[str, dict[str, str | None]] = {
    "preempted": {"FALSE": None, "TRUE": "Compute Engine is preempting this VM"},
    "maintenance-event": {
        "NONE": None,
        "MIGRATE_ON_HOST_MAINTENANCE": None,  # The VM moves, and its programs go on.
        "TERMINATE_ON_HOST_MAINTENANCE": "Compute Engine will stop this VM for maintenance",
    },
}


def sources() -> list[Source]:
    server = metadata.Server("GCE_METADATA_HOST", "metadata.google.internal")
    return [_Key(server, name, meanings) for name, meanings in _MEANINGS.items()]


class _Key:
    poll_seconds = metadata.POLL_SECONDS

    def __init__(
        self, server: metadata.Server, name: str, meanings: Mapping[str, str | None]
    ) -> None:
        self._server, self._meanings = server, meanings
        self._path = f"/computeMetadata/v1/instance/{name}"
        self._etag: str | None = None

    def look(self) -> str | None:
        etag, self._etag = self._etag, None
        path, timeout = self._path, metadata.TIMEOUT_SECONDS
        if etag:  # Without the last value's ETag, a wait would miss a change that came before it.
            query = {"wait_for_change": "true", "last_etag": etag, "timeout_sec": _WAIT_SECONDS}
            path, timeout = f"{path}?{urllib.parse.urlencode(query)}", timeout + _WAIT_SECONDS
        reply = self._server.ask(path, {"Metadata-Flavor": "Google"}, timeout=timeout)
        if (value := reply.text()) not in self._meanings:
            raise reply.not_understood()
        self._etag = reply.headers["ETag"]
        return self._meanings[value]
