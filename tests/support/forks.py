"""Real processes, forked from one that has done the imports, which are most of a short launch."""

import ctypes
import functools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time

_SET_CHILD_SUBREAPER = 36


class Forked:
    """`python -m module ...`, with the part of `subprocess.Popen` that the tests use."""

    def __init__(self, prefix, arguments, env, cwd, outputs):
        channel = _server(tuple(prefix))
        request = json.dumps([arguments, env, str(cwd)]).encode()
        socket.send_fds(channel, [request], [file.fileno() for file in outputs])
        self.pid, self.returncode = int(channel.recv(16)), None

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server(prefix):
    # The server's grandchildren then become this process's children, to be waited for.
    assert ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with theirs:
        command = [*prefix, sys.executable, "-P", __file__, str(theirs.fileno())]
        quiet = dict.fromkeys(["stdin", "stdout"], subprocess.DEVNULL)
        _server.process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], **quiet)
    return ours


def _wait_for_a_request(channel):
    """Returns only in a new process. The server ends when the tests do."""
    while True:
        request, outputs, _, _ = socket.recv_fds(channel, 2**20, 2)
        if not request:
            os._exit(0)
        told, tell = os.pipe()
        if (middle := os.fork()) == 0:
            if (child := os.fork()) == 0:
                os.close(told), os.close(tell), channel.close()
                return *json.loads(request), outputs
            os.write(tell, b"%d" % child)
            os._exit(0)
        os.waitpid(middle, 0)
        channel.send(os.read(told, 16))
        for descriptor in (told, tell, *outputs):
            os.close(descriptor)


if __name__ == "__main__":
    import gc

    import jax

    import jaxresume.cli.train
    import jaxresume.trainer  # noqa: F401

    gc.freeze()
    sys.argv, env, cwd, outputs = _wait_for_a_request(socket.socket(fileno=int(sys.argv[1])))
    for target, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, target)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path.insert(0, cwd)
    jax.config.update("jax_num_cpu_devices", int(env["JAX_NUM_CPU_DEVICES"]))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
