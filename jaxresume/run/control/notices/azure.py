"""Azure's scheduled events. None is ever approved, since that would make it begin sooner."""

import email.utils
import time

from jaxresume.run.control.notices import metadata
from jaxresume.run.control.notices.source import Source
from jaxresume.storage.documents import Document

_HEADERS = {"Metadata": "true"}
_NAME = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
_EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
# The first request switches the service on, which may take two minutes.
_FIRST_TIMEOUT_SECONDS = 130.0
# Planned maintenance is announced 15 minutes ahead, but a move off failing hardware days ahead.
_SOON_SECONDS = 16 * 60


def sources() -> list[Source]:
    server = metadata.Server("AZURE_POD_IDENTITY_AUTHORITY_HOST", "http://169.254.169.254")
    return [_ScheduledEvents(server)]


class _ScheduledEvents:
    poll_seconds = metadata.POLL_SECONDS

    def __init__(self, server: metadata.Server) -> None:
        self._server, self._name = server, ""
        self._timeout = _FIRST_TIMEOUT_SECONDS

    def look(self) -> str | None:
        self._name = self._name or self._ask_for_name()
        timeout, self._timeout = self._timeout, metadata.TIMEOUT_SECONDS
        reply = self._server.ask(_EVENTS, _HEADERS, timeout=timeout)
        try:
            for event in reply.document()["Events"]:
                # Each VM also gets the events of the others in its scale set or availability set.
                is_ours = self._name in [name.casefold() for name in event["Resources"]]
                if is_ours and _ends_the_vm_soon(event):
                    return f"Azure has scheduled the event {event['EventType']} for this VM"
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise reply.not_understood() from error
        return None

    def _ask_for_name(self) -> str:
        reply = self._server.ask(_NAME, _HEADERS)
        if len(reply.text().split()) != 1 or reply.text()[0] in "<{[":
            raise reply.not_understood()
        return reply.text().casefold()


def _ends_the_vm_soon(event: Document) -> bool:
    if event["EventType"] in ("Preempt", "Terminate"):
        return True
    # A Freeze keeps the memory. An event that has started is still listed after the VM is back.
    if event["EventType"] not in ("Reboot", "Redeploy") or event["EventStatus"] != "Scheduled":
        return False
    begins = email.utils.parsedate_to_datetime(event["NotBefore"]).timestamp()
    return bool(begins - time.time() <= _SOON_SECONDS)
