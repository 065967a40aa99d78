"""The HTTP client for ranged reads, against the standard library's server on loopback."""

import asyncio
import contextlib
import http.server
import os
import select
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from jaxresume.storage.connections import Connections


class Handler(http.server.BaseHTTPRequestHandler):
    """A server, and a proxy for servers on loopback."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.client_address, self.path, self.headers))
        way = self.path.rpartition("/")[2]
        self.close_connection = way not in ("length", "chunked")
        self.wfile.write(
            {
                "length": b"HTTP/1.1 200 OK\r\ncontent-LENGTH: 5\r\n\r\nhello",
                "hung-up": b"HTTP/1.1 200\r\nContent-Length: 5\r\n\r\nhello",
                "chunked": b"HTTP/1.1 103\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked"
                b"\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: x\r\n\r\n",
                "until-closed": b"HTTP/1.0 200 OK\r\n\r\nhello",
                "short": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhello",
                "nonsense": b"SSH-2.0\r\n\r\n",
                "nothing": b"",
            }[way]
        )

    def do_CONNECT(self):
        self.server.seen.append((self.client_address, self.path, self.headers))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


class Server(http.server.ThreadingHTTPServer):
    def handle_error(self, *_):
        """The client ends its connections with a reset."""


@contextlib.contextmanager
def serving(context=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.seen = []
        server.url = f"http{'s' * bool(context)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def get(url, *ways, ca_bundle=None):
    async def each():
        bodies = []
        with contextlib.closing(Connections(url, ca_bundle)) as connections:
            for way in ways:
                bodies.append((await connections.get(f"/{way}", "", lambda head: None))[1])
                while way == "hung-up" and not connections._idle[0][1].reader.at_eof():
                    await asyncio.sleep(0.001)
        return bodies

    return asyncio.run(each())


def test_every_form_of_body_is_read_and_a_connection_is_used_until_it_ends():
    ways = ("length", "chunked", "length", "until-closed", "hung-up", "length")
    with serving() as server:
        assert get(server.url, *ways) == [b"hello"] * 6
    clients = [client for client, *_ in server.seen]
    assert [clients.index(client) for client in clients] == [0, 0, 0, 0, 4, 5]


@pytest.mark.parametrize("way", ["short", "nonsense", "nothing"])
def test_a_broken_answer_is_a_connection_error(way):
    with serving() as server, pytest.raises(ConnectionError):
        get(server.url, way)


def test_a_proxy_is_asked_unless_no_proxy_names_the_host(monkeypatch):
    with serving() as server, serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://me:p%40ss@"))
        get(server.url, "length")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        get(server.url, "length")
    ((_, target, headers),) = proxy.seen
    assert (target, headers["Proxy-Authorization"]) == (
        f"{server.url}/length",
        "Basic bWU6cEBzcw==",
    )
    assert [headers["Proxy-Authorization"] for *_, headers in server.seen] == [None]


@pytest.mark.process
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is missing")
@pytest.mark.parametrize("through_proxy", [False, True])
def test_a_servers_certificate_is_checked(tmp_path, monkeypatch, through_proxy):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out certificate -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    with serving(context) as server, serving() as proxy:
        if through_proxy:
            monkeypatch.setenv("https_proxy", proxy.url)
        with pytest.raises(ssl.SSLCertVerificationError):
            get(server.url, "length")
        trusted = str(tmp_path / "certificate")
        assert get(server.url, "length", "chunked", ca_bundle=trusted) == [b"hello"] * 2
    assert len(proxy.seen) == 2 * through_proxy
