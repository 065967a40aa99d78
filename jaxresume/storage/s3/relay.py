"""Pass botocore's credentials on to TensorStore, each time that it needs new ones.

TensorStore takes no keys as arguments, and its own search does not know all that the AWS CLI
does. It can ask a container's credentials server, so this process is one: on loopback, for a
caller that shows a random token from a file which only this user can read.
"""

import datetime
import functools
import hmac
import http.server
import json
import secrets
import tempfile
import threading

from jaxresume.messages import log
from jaxresume.storage.s3.account import Account

# How long TensorStore may use the keys. botocore's are good for ten more minutes, or longer.
_TRUSTED_FOR = datetime.timedelta(minutes=9)


@functools.cache
def start(user: Account) -> tuple[str, str]:
    """The server's URL, and the path of the file with its token. Both last as the process does."""
    token = secrets.token_hex(32).encode()
    file = tempfile.NamedTemporaryFile(prefix="jaxresume-", buffering=0)  # noqa: SIM115
    file.write(token)

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10
        token_file = file  # It is deleted when nothing refers to it.

        def do_GET(self) -> None:
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), token):
                self.send_error(403)
                return
            try:
                content = _as_json(user)
            except Exception as error:  # TensorStore would report only the status.
                log.warning(f"Could not renew the AWS credentials: {error}")
                self.send_error(503)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, name="jaxresume-relay", daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/", file.name


def _as_json(user: Account) -> bytes:
    keys, until = user.keys(), datetime.datetime.now(datetime.UTC) + _TRUSTED_FOR
    fields = {
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "Token": keys.token or "",
        "Expiration": until.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    return json.dumps(fields).encode()
