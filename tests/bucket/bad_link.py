"""Runs and reads a checkpoint while TensorStore's way to the emulator is broken, or slow.

It runs in the emulator's namespace, with the limits cut to about a second, and prints as JSON how
each try ended.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

import jax.numpy as jnp

import jaxresume as jr
from jaxresume.errors import Error
from jaxresume.storage.gcs import client
from jaxresume.storage.s3 import client as s3_client
from jaxresume.storage.s3 import service as s3
from tests.support.loops import loop, make_stream

_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Link:
    """A proxy on loopback. Its `state` is sound, slow, silent, 503 or refused."""

    def __init__(self, port, own_port=0):
        self._port, self._listener, self.own_port = port, None, own_port
        self._open = []
        self.set("sound")

    def set(self, state):
        self.state = state
        while self._open:
            with contextlib.suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)
        if state == "refused" and self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
            self._listener = None
        elif state != "refused" and not self._listener:
            self._listener = socket.create_server(("127.0.0.1", self.own_port))
            self.own_port = self._listener.getsockname()[1]
            _start(self._accept, self._listener)

    def _accept(self, listener):
        while True:
            near = listener.accept()[0]
            self._open.append(near)
            if self.state == "503":
                _start(self._turn_away, near)
            elif self.state != "silent":
                far = socket.create_connection(("127.0.0.1", self._port))
                _start(self._carry, near, far)
                _start(self._carry, far, near)

    def _turn_away(self, near):
        near.recv(2**16)
        near.sendall(_UNAVAILABLE)

    def _carry(self, source, target):
        while content := source.recv(2**16):
            if self.state == "slow":
                time.sleep(len(content) / 3e6)
            target.sendall(content)
        target.shutdown(socket.SHUT_WR)


def _start(work, *arguments):
    def quietly():
        with contextlib.suppress(OSError):
            work(*arguments)

    threading.Thread(target=quietly, daemon=True).start()


def ending(work):
    try:
        work()
    except Error as error:
        return f"{type(error).__name__}: {error}"
    return "done"


def _link_to_gcs():
    link = Link(int(os.environ["TENSORSTORE_GCS_HTTP_URL"].rpartition(":")[2]))
    os.environ["TENSORSTORE_GCS_HTTP_URL"] = f"http://127.0.0.1:{link.own_port}"
    return link


def _link_to_s3():
    link, direct = Link(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])), s3.kvstore
    s3.kvstore = lambda url: {**direct(url), "endpoint": f"http://127.0.0.1:{link.own_port}"}
    return link


def main(url, state):
    link = (_link_to_s3 if url.startswith("s3:") else _link_to_gcs)()
    os.environ["TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS"] = "3" if state == "slow" else "1"
    client.RETRY_SECONDS = s3_client.RETRY_SECONDS = 1
    size = 4_000_000 if state == "slow" else 2048

    def train(**options):
        start = {"w": jnp.linspace(0, 1, size), "count": jnp.int32(0)}
        return loop(url, make_stream(epochs=1), state=start, **options)

    def break_and_preempt(run):
        link.set(state)
        signal.raise_signal(signal.SIGTERM)

    if state == "slow":
        link.set(state)
        return {"save": ending(train), "read": ending(lambda: jr.restore(url))}
    train(stop_at=1)
    endings = {"save": ending(lambda: train(each=break_and_preempt))}
    endings["read"] = ending(lambda: jr.restore(url))
    link.set("sound")
    return {**endings, "steps left": len(train().seen)}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
