"""How jaxresume itself gets to remote machines: from a checkout, or from a copy of the examples."""

import itertools
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from jaxresume.tools.examples import SOURCE_ARCHIVE, copy_examples
from tests.support.runs import ROOT
from tests.tpu.cloud import RUN, ZONE, words_in, write_program

pytestmark = pytest.mark.process

LAUNCH = ("config.yaml", RUN, f"--zone={ZONE}", "--type=v5e-8", "--poll=0.1")


@pytest.fixture
def scripts(cloud):
    """A copy in a project that has a pyproject.toml of its own."""
    (cloud.work / "pyproject.toml").write_text('[project]\nname = "mine"\n')
    copy_examples(str(cloud.work))
    return cloud.work / "tpu_scripts"


def assert_uv_can_build_jaxresume(cloud):
    arguments = words_in(cloud.root / "uv-pip")
    source = Path(dict(itertools.pairwise(arguments))["--directory"])
    assert arguments[-1].startswith(".[tpu,")
    assert (source / "constraints.txt").read_text() == (ROOT / "constraints.txt").read_text()
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", cloud.root]
    subprocess.run(build, cwd=source, check=True)
    with zipfile.ZipFile(next(cloud.root.glob("jaxresume-*.whl"))) as wheel:
        assert wheel.read("jaxresume/trainer.py") == (ROOT / "jaxresume/trainer.py").read_bytes()


@pytest.mark.full
def test_launch_from_a_checkout(cloud):
    cloud.attempts_do("exit 0")
    cloud.run("launch.sh", *LAUNCH).ends(0)
    assert_uv_can_build_jaxresume(cloud)


def test_launch_from_a_copy(cloud, scripts):
    train = scripts / "train.sh"
    train.write_text(train.read_text().replace('say "installing', 'say "edited, installing'))
    check = 'echo --remote; cp "${PYTHONPATH%%:*}/jaxresume/trainer.py" "$CLOUD"'
    write_program(cloud.root / "bin/jaxresume", check)
    cloud.attempts_do("exit 0")
    assert "edited, installing" in cloud.run(scripts / "launch.sh", *LAUNCH).ends(0).out
    assert (cloud.root / "trainer.py").exists()
    assert_uv_can_build_jaxresume(cloud)


@pytest.mark.full
def test_train_from_a_copy(cloud, scripts):
    path = f"{cloud.root}/worker-bin:/usr/bin:/bin"
    env = {"HOME": str(cloud.root), "PATH": path, "WORKER_NUMBER": "0"}
    cloud.attempts_do("exit 75")
    cloud.run(scripts / "train.sh", "config.yaml", RUN, env=env).ends(75)
    assert_uv_can_build_jaxresume(cloud)


def test_a_copy_without_its_source_is_refused(cloud, scripts):
    (cloud.work / SOURCE_ARCHIVE).write_text("damaged")
    assert "Cannot unpack" in cloud.run(scripts / "launch.sh", *LAUNCH).ends(2).err
    (cloud.work / SOURCE_ARCHIVE).unlink()
    assert "jaxresume examples DIR" in cloud.run(scripts / "launch.sh", *LAUNCH).ends(2).err
    assert cloud.get("calls") == []


def test_the_skypilot_recipe_installs_jaxresume_from_a_copy(cloud, scripts):
    write_program(cloud.root / "bin/pip", "true")
    write_program(cloud.root / "bin/uv", '[ "$1" = venv ] || cat pyproject.toml')
    setup = YAML(typ="safe").load(cloud.work / "examples/skypilot.yaml")["setup"]
    env = {"PATH": f"{cloud.root}/bin:{os.environ['PATH']}", "TMPDIR": str(cloud.root)}
    installed = subprocess.check_output(["bash", "-c", setup], cwd=cloud.work, env=env, text=True)
    assert installed == (ROOT / "pyproject.toml").read_text()
