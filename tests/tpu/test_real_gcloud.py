"""The scripts' commands meet the real gcloud, with no account and only loopback."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.runs import ROOT
from tests.tpu import api
from tests.tpu.cloud import RUN, ZONE

pytestmark = [
    pytest.mark.process,
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("gcloud"), reason="gcloud is not on PATH"),
]

PARSED = "do not currently have an active account"


@pytest.fixture
def anonymous(tmp_path):
    """Changes to the environment."""
    settings = [n for n in os.environ if n.startswith("CLOUDSDK_") or n.lower().endswith("_proxy")]
    return {
        **dict.fromkeys(name for name in settings if name != "CLOUDSDK_PYTHON"),
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "CLOUDSDK_CONFIG": str(tmp_path / "gcloud"),
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
    }


@pytest.fixture
def offline(loopback_only, anonymous):
    def run(*command, **more):
        env = {name: value for name, value in {**anonymous, **more}.items() if value is not None}
        options = {"env": env, "capture_output": True, "text": True, "timeout": 240}
        return subprocess.run([*loopback_only, *command], **options)

    return run


def test_every_command_line_is_accepted(cloud, offline):
    cloud.attempts_do("exit 0")
    cloud.launch("--project=p", "eval.prompt=it's  $5, --really\n").ends(0)
    commands = cloud.get("calls")
    place = (RUN, "--zone", ZONE, "--project=p", "--dry-run")
    others = ["--on-demand", "--type=v4-8", "--wait=1d", "--create-flag=--network=n"]
    for script in (
        cloud.run("launch.sh", "config.yaml", *place, *others),
        cloud.run("logs.sh", *place, "--follow"),
        cloud.run("teardown.sh", *place),
    ):
        lines = script.ends(0).out.splitlines()
        commands += [shlex.split(line)[1:] for line in lines if not line.startswith("#")]
    commands.append([*commands[-1], "--async"])  # An idle worker's.

    for command in set(map(tuple, commands)):
        assert PARSED in offline("gcloud", *command).stderr, command


def test_the_bucket_commands_in_the_docs_are_accepted(offline):
    (create,) = re.findall(
        r"gcloud storage buckets create .*", (ROOT / "docs/guides/tpus.md").read_text()
    )
    flags = re.findall(r"\| `(--\S+)` \|", (ROOT / "docs/reference/buckets.md").read_text())
    assert "--soft-delete-duration=0" in create
    assert "--clear-soft-delete" in flags
    for command in (create, f"gcloud storage buckets update gs://my-bucket {' '.join(flags)}"):
        assert PARSED in offline(*shlex.split(command), "--project=p").stderr, command


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("--preemptible", "unrecognized arguments"), ("--valid-until-duration=soon", "'soon' must")],
)
def test_a_wrong_command_line_is_not(cloud, offline, mistake, message):
    out = cloud.launch("--project=p", f"--create-flag={mistake}", "--dry-run").ends(0).out
    (create,) = (shlex.split(line) for line in out.splitlines() if " create " in line)
    err = offline(*create).stderr
    assert PARSED not in err
    assert message in err


def test_the_launcher_understands_what_it_prints(cloud, bucket, anonymous, processes, tmp_path):
    server = processes.python(api.__file__, tmp_path / "asked", **bucket.options)
    port = int(server.until(lambda: server.out.endswith("\n")).out)
    storage = bucket.options["env"]["STORAGE_EMULATOR_HOST"]
    env = {
        **anonymous,
        "CLOUDSDK_AUTH_DISABLE_CREDENTIALS": "true",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://127.0.0.1:{port}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{storage}/storage/v1/",
    }
    options = {"run": f"{bucket.url}/run", "prefix": bucket.options["prefix"], "env": env}

    err = cloud.launch("--project=p", "--zone=us-east5-b", **options).ends(3).err
    assert "is FAILED: No capacity" in err
    assert "deleted by a person" in err
    assert server.err.count('"DELETE ') == server.err.count("force=True") == 2
    first, _ = map(json.loads, (tmp_path / "asked").read_text().splitlines())
    assert first["spot"] == {}
    assert first["queueingPolicy"] == {"validUntilDuration": "900s"}


def test_the_newest_checkpoint_is_read_from_its_listing(bucket, offline):
    for name in ("9/manifest.json", "10/manifest.json", "11/state/_METADATA"):
        bucket.put(f"my run/checkpoints/{name}", b"{}")
    storage = bucket.options["env"]["STORAGE_EMULATOR_HOST"]
    script = 'set -eo pipefail; source "$0"; run_dir=$1; newest_checkpoint'
    found = offline(
        *("bash", "-c", script, ROOT / "tpu_scripts/lib/cloud.sh", f"{bucket.url}/my run"),
        CLOUDSDK_AUTH_DISABLE_CREDENTIALS="true",
        CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE=f"{storage}/storage/v1/",
    )
    assert (found.returncode, found.stdout) == (0, "10\n"), found.stderr
