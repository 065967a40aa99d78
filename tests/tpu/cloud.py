"""A test's side of the stand-in cloud: set it up, run the scripts against it, and interfere."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.bucket import until
from tests.support.processes import Process
from tests.support.runs import ROOT
from tests.tpu import gcloud

RUN = "gs://bucket/runs/a"
ZONE = "us-west4-a"
CONFIG = "task: {name: mlp}\ndata: {batch_size: 8}\ntrain: {steps: 9}\n"
_PYTHON = shlex.quote(sys.executable)

# The launcher's own `jaxresume`. A real one on PATH would look for credentials for the bucket.
_CHECK = """
    [ "$2" != --help ] || exec echo --remote
    echo "$*" >>"$CLOUD/checks"
    exit "$(cat "$CLOUD/verdict" 2>/dev/null || echo 0)"
"""

# On a worker, pip "installs" this uv, and uv a `jaxresume` that runs the next of the scripts.
_WORKER_PROGRAMS = {
    "python3": """
        while [ "$1" != --target ]; do shift; done
        mkdir -p "$2/bin" && cp "$CLOUD/worker-bin/stand-in-uv" "$2/bin/uv"
    """,
    "stand-in-uv": """
        printf '%s\\0' "$@" >"$CLOUD/uv-$1"
        [ ! -e "$CLOUD/no-packages" ] || { echo "error: no solution found" >&2; exit 2; }
        [ "$1" = venv ] || exit 0
        mkdir -p "${!#}/bin"
        cp "$CLOUD/worker-bin/stand-in-python" "${!#}/bin/python"
        cp "$CLOUD/worker-bin/stand-in-jaxresume" "${!#}/bin/jaxresume"
    """,
    # A test that wants the real one deletes this, and gives it servers of its own.
    "curl": 'echo "curl: there is no network" >&2; exit 7',
    "stand-in-python": f'PYTHONPATH={shlex.quote(str(ROOT))} exec {_PYTHON} "$@"',
    "stand-in-jaxresume": """
        attempt=1
        while [ -e "$CLOUD/started/$attempt-$WORKER_NUMBER" ]; do attempt=$((attempt + 1)); done
        save() { echo "runs/a/checkpoints/$1/manifest.json" >>"$CLOUD/objects"; }
        hold() { until [ -e "$CLOUD/go" ]; do sleep 0.05; done; }
        printf '%s\\0' "$@" >"$CLOUD/started/$attempt-$WORKER_NUMBER"
        source "$CLOUD/scripts/$attempt"
    """,
}


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


def words_in(path):
    return path.read_text().split("\0")[:-1]


class Script(Process):
    """One of the shell scripts, as the leader of a process group, as it is in a terminal."""

    def __init__(self, command, env, cwd):
        self._files = [open(f"{env['CLOUD']}/{id(self)}.{n}", "a+") for n in (1, 2)]  # noqa: SIM115
        out, err = self._files
        self.popen = subprocess.Popen(
            command, stdout=out, stderr=err, env=env, cwd=cwd, start_new_session=True
        )

    def send(self, number):
        os.killpg(self.popen.pid, number)
        return self

    def close(self):
        if self.popen.poll() is None:
            self.send(signal.SIGKILL)
        super().close()


class Cloud:
    """A slice has one worker for every 8 in its type's name."""

    def __init__(self, folder):
        self.root, self.work = folder / "cloud", folder / "my work"
        for path in (self.work, self.root / "scripts", self.root / "started"):
            path.mkdir(parents=True)
        (self.work / "config.yaml").write_text(CONFIG)
        (self.root / "objects").touch()
        empty = {"tpus": {}, "calls": [], "fates": [], "outages": {}, "cut": [], "made": 0}
        (self.root / "cloud.json").write_text(json.dumps(empty))
        stand_in = f'exec {_PYTHON} -I -S {shlex.quote(gcloud.__file__)} "$@"'
        write_program(self.root / "bin/gcloud", stand_in)
        write_program(self.root / "bin/jaxresume", _CHECK)
        for name, text in _WORKER_PROGRAMS.items():
            write_program(self.root / "worker-bin" / name, text)
        self._scripts = []

    def close(self):
        for script in self._scripts:
            script.close()
        gcloud.power_off(self.root / "tpus")

    def run(self, script, *arguments, prefix=(), env=None):
        own = {"CLOUD": str(self.root), "PATH": f"{self.root}/bin:{os.environ['PATH']}"}
        unset = dict.fromkeys(
            ["PYTHONDONTWRITEBYTECODE", "STORAGE_EMULATOR_HOST", "JAX_COMPILATION_CACHE_DIR"]
        )
        folders = {"TMPDIR": str(self.root), "GIT_CEILING_DIRECTORIES": str(self.root.parent)}
        merged = {**os.environ, **unset, **own, **folders, "USER": "Ada.L", **(env or {})}
        merged = {name: value for name, value in merged.items() if value is not None}
        command = [*prefix, str(ROOT / "tpu_scripts" / script), *arguments]
        self._scripts.append(Script(command, merged, self.work))
        return self._scripts[-1]

    def launch(self, *arguments, hosts=1, poll=0.1, run=RUN, **options):
        place = ["--zone", ZONE, f"--type=v5e-{8 * hosts}", f"--poll={poll}"]
        return self.run("launch.sh", "config.yaml", run, *place, *arguments, **options)

    def attempts_do(self, *scripts):
        """Shell code in place of training. It may `save STEP`, and `hold` until `let_go`."""
        for number, text in enumerate(scripts, 1):
            (self.root / f"scripts/{number}").write_text(text)

    def let_go(self):
        (self.root / "go").touch()

    def started(self):
        """ATTEMPT-WORKER for each time that `jaxresume` was run."""
        return sorted(os.listdir(self.root / "started"))

    def set(self, **values):
        """`fates` of the next requests; `outages`, as a count for each command; and the workers
        that the next starts are `cut` off from."""
        with gcloud.opened(self.root) as cloud:
            cloud.update(values)

    def get(self, key):
        with gcloud.opened(self.root) as cloud:
            return cloud[key]

    def calls(self, command):
        """The flags of each call of it."""
        understood = map(gcloud.understand, self.get("calls"))
        return [flags for function, _, flags in understood if function.__name__ == command]

    def is_empty(self):
        return not self.get("tpus") and not gcloud.processes_on(self.root / "tpus")

    def machine(self):
        (tpu,) = self.get("tpus").values()
        return Path(tpu["machine"])

    def enter(self, state, initiator="SERVICE"):
        with gcloud.opened(self.root) as cloud:
            (tpu,) = cloud["tpus"].values()
            tpu["resource"]["state"] = {"state": state, "stateInitiator": initiator}

    def preempt(self, notice):
        machine = self.machine()
        self.enter("SUSPENDING")
        if notice:  # What systemd sends to the processes of a login at shutdown.
            pids = gcloud.processes_on(machine)
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
                gcloud.send(pids, number)
            jobs = list(machine.glob("*/jaxresume-job"))
            until(lambda: all((job / "exit-code").exists() for job in jobs))
        gcloud.power_off(machine)
        self.enter("SUSPENDED")
