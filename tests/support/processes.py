"""Real processes, which a test starts, signals and reads."""

import json
import os
import subprocess
import sys
import tempfile
import time

from tests.support.forks import Forked
from tests.support.runs import ROOT

_TIMEOUT = 240


class Process:
    def __init__(self, prefix, arguments, env, cwd, forked):
        self._files = out, err = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        if forked:
            self.popen = Forked(prefix, arguments[1:], env, cwd, self._files)
        else:
            command = [*prefix, sys.executable, *arguments]
            self.popen = subprocess.Popen(command, stdout=out, stderr=err, env=env, cwd=cwd)

    out = property(lambda self: self._read(0))
    err = property(lambda self: self._read(1))

    def _read(self, number):
        return os.pread(self._files[number].fileno(), 2**28, 0).decode()

    def until(self, condition):
        deadline = time.monotonic() + _TIMEOUT
        while not condition():
            assert self.popen.poll() is None or condition(), f"it ended first:\n{self.err}"
            assert time.monotonic() < deadline, f"it took too long:\n{self.err}"
            time.sleep(0.002)
        return self

    def send(self, number):
        self.popen.send_signal(number)
        return self

    def ends(self, *codes):
        assert self.popen.wait(_TIMEOUT) in codes, self.err
        return self

    def close(self):
        self.popen.kill()
        self.popen.wait()
        for file in self._files:
            file.close()


class Processes:
    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.close()

    def python(self, *arguments, devices=1, env=None, cwd=ROOT, prefix=(), fresh=False):
        """Forked to save the imports, unless it is to be `fresh` or needs its own surroundings."""
        merged = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), **(env or {})}
        merged.pop("PYTHONDONTWRITEBYTECODE", None)
        merged = {name: value for name, value in merged.items() if value is not None}
        usual = env is None and (not prefix or prefix[-1] == "--preserve-credentials")
        forked = usual and not fresh and arguments[0] == "-m" and sys.platform == "linux"
        self._started.append(Process(prefix, [*map(str, arguments)], merged, cwd, forked))
        return self._started[-1]

    def jaxresume(self, *arguments, faults=None, **options):
        """The real command; with `faults`, it signals itself at exact points: see faults.py."""
        if faults is None:
            return self.python("-m", "jaxresume", *arguments, **options)
        return self.python("-m", "tests.support.faults", json.dumps(faults), *arguments, **options)

    def train(self, config, *arguments, **options):
        return self.jaxresume("train", config, *arguments, **options)
