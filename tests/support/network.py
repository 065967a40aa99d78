"""A network namespace with only loopback, which several processes can share."""

import contextlib
import shutil
import subprocess
import sys

import pytest

# Brings loopback up (SIOCSIFFLAGS), and lasts until its standard input closes.
_HOLD = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))
socket.sethostname("localhost")
print("up", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def namespace():
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("no network namespace can be made here: unshare or nsenter is missing")
    command = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c", _HOLD]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as holder:
        if holder.stdout.readline() != "up\n":
            pytest.skip(f"no network namespace can be made here: {holder.stderr.read().strip()}")
        yield [
            "nsenter",
            f"--target={holder.pid}",
            "--user",
            "--net",
            "--uts",
            "--preserve-credentials",
        ]
