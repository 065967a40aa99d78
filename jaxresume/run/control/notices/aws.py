"""EC2's notice of a spot interruption, through IMDSv2.

A rebalance recommendation is not asked for: the instance may run for hours after one.
"""

import os
import time
from http import HTTPStatus

from jaxresume.errors import Refused
from jaxresume.run.control.notices import metadata
from jaxresume.run.control.notices.source import NoAnswer, Source

_ENDPOINT = "AWS_EC2_METADATA_SERVICE_ENDPOINT"
_TOKEN_SECONDS = 21600  # the longest that EC2 grants
_TOKEN_LIFE = "X-aws-ec2-metadata-token-ttl-seconds"


def sources() -> list[Source]:
    is_disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if is_disabled and not os.environ.get(_ENDPOINT, "").strip():
        raise Refused(
            "The notice aws needs EC2's metadata server, and AWS_EC2_METADATA_DISABLED forbids "
            "its use. Unset that variable, or train.notice (notice=)."
        )
    is_ipv6 = os.environ.get(f"{_ENDPOINT}_MODE", "").lower() == "ipv6"
    default = "http://[fd00:ec2::254]" if is_ipv6 else "http://169.254.169.254"
    return [_InstanceAction(metadata.Server(_ENDPOINT, default))]


class _InstanceAction:
    poll_seconds = metadata.POLL_SECONDS

    def __init__(self, server: metadata.Server) -> None:
        self._server = server
        self._token, self._renew_at = "", 0.0

    def look(self) -> str | None:
        if not self._token or time.monotonic() >= self._renew_at:
            self._renew_token()
        reply = self._ask()
        if reply.status == HTTPStatus.UNAUTHORIZED:  # A token can end early, as at a hibernation.
            self._renew_token()
            reply = self._ask()
        if reply.status == HTTPStatus.NOT_FOUND:
            return None
        action = reply.document().get("action")
        if action not in ("stop", "terminate", "hibernate"):
            raise reply.not_understood()
        return f"EC2 will {action} this instance"

    def _ask(self) -> metadata.Reply:
        headers = {"X-aws-ec2-metadata-token": self._token}
        return self._server.ask("/latest/meta-data/spot/instance-action", headers)

    def _renew_token(self) -> None:
        self._token = ""
        try:
            reply = self._server.ask("/latest/api/token", {_TOKEN_LIFE: str(_TOKEN_SECONDS)}, "PUT")
        except NoAnswer as error:
            hint = "in a container, the instance's metadata hop limit must be 2 or more"
            raise NoAnswer(f"{error}; {hint}") from error
        token, granted = reply.text(), reply.headers.get(_TOKEN_LIFE, "")
        if not (token and token.isascii() and token.isprintable()):
            raise reply.not_understood()
        seconds = int(granted) if granted.isdecimal() else _TOKEN_SECONDS
        self._token, self._renew_at = token, time.monotonic() + seconds / 2
