"""Real installations. They need the package index, so only `make check-install` runs them."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support.runs import ROOT, history
from tests.tokens.stores import documents, word_tokenizer

PAGE = "docs/reference/install.md"
pytestmark = [pytest.mark.process, pytest.mark.full, pytest.mark.install]

URL = "https://example.com/jaxresume.git"
SOURCE = ["Makefile", "README.md", "constraints.txt", "pyproject.toml"]
SOURCE += ["configs", "examples", "jaxresume", "tpu_scripts"]
IMPORT_EVERYTHING = """
import importlib, pkgutil, jaxresume
for module in pkgutil.walk_packages(jaxresume.__path__, "jaxresume."):
    if module.name != "jaxresume.data.chat.sandbox":  # Its importer first asks for the extra.
        importlib.import_module(module.name)
print(jaxresume.__file__)
"""
SAVE_A_DATASET = """
import datasets
datasets.Dataset.from_dict({"x": [[0.0, 1.0]] * 8, "y": [0, 1] * 4}).save_to_disk("table")
"""
IMPORT_THE_KERNEL = """
from jaxresume.tasks.layers import attention_tokamax
attention_tokamax.require_installed()
from tokamax._src.ops.attention import base, pallas_mosaic_gpu, pallas_mosaic_gpu_vjp
backward = pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp()
pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(vjp=backward)
"""


class Machine:
    """A new virtual environment, a checkout that it has not installed, and a folder to work in."""

    def __init__(self, folder):
        self.venv, self.checkout, self.work = folder / "venv", folder / "checkout", folder / "work"
        self.checkout.mkdir(parents=True)
        self.work.mkdir()
        for name in SOURCE:
            if (ROOT / name).is_dir():
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(ROOT / name, self.checkout / name, ignore=ignore)
            else:
                shutil.copy(ROOT / name, self.checkout)
        subprocess.run([sys.executable, "-m", "venv", self.venv], check=True)
        author = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
        self.run(f"git init -q && git add . && git {author} commit -qm Source", self.checkout)

    def run(self, script, cwd=None, exits=0, stdin=""):
        """Run bash with the environment activated, and return what it printed."""
        unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "MAKEFLAGS", "VENV", "GIT_DIR")
        env = {name: value for name, value in os.environ.items() if name not in unset} | {
            "PATH": f"{self.venv}/bin:{os.environ['PATH']}",
            "JAX_NUM_CPU_DEVICES": "1",
            "PIP_COMPILE": "0",
            "PIP_CONSTRAINT": (self.checkout / "constraints.txt").as_uri(),
        }
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command, cwd = ["bash", "-ec", script], cwd or self.work
        ended = subprocess.run(command, cwd=cwd, env=env, input=stdin, timeout=1200, **options)
        assert ended.returncode == exits, f"{script}\n{ended.stdout}"
        return ended.stdout

    def python(self, code):
        return self.run("python -", stdin=code)

    def train(self, data, exits=0):
        config = {"run_dir": f"runs/{data}", "task": {"name": "mlp"}, "train": {"steps": 2}}
        config["data"] = {"train": data, "batch_size": 4}
        (self.work / "config.yaml").write_text(json.dumps(config))
        return self.run("jaxresume train config.yaml", exits=exits)

    def packages(self):
        (site,) = self.venv.glob("lib/*/site-packages")
        return {x.name.lower() for x in importlib.metadata.distributions(path=[str(site)])}


def test_each_way_to_install(reader, tmp_path):
    """One test, because each step builds on the installation of the step before it."""
    machine = Machine(tmp_path / "machine")
    from_a_wheel(reader, machine)
    base = machine.packages()
    assert base.isdisjoint({"datasets", "pillow", "pyarrow", "pytest", "ruff", "tokenizers"})
    machine.run("pip uninstall --yes jaxresume")
    from_a_git_url(reader, machine)
    with_make_demo(reader, machine)
    assert machine.packages() == base
    with_text(reader, machine)
    with_datasets(reader, machine)
    with_images(machine)
    if sys.version_info >= (3, 12):
        with_tokamax(reader, machine)


def from_a_wheel(reader, machine):
    machine.run(reader.text("pip wheel"), machine.checkout)
    shutil.move(machine.checkout / "dist", machine.work)
    machine.run(reader.text("pip install dist/"))
    assert f"{machine.venv}/lib/" in machine.python(IMPORT_EVERYTHING)
    printed = machine.run("\n".join(reader.commands("jaxresume examples my-project")))
    reader.shows("jaxresume examples my-project", printed)
    project = machine.work / "my-project"
    assert history(project / "runs/own_task")[-1]["eval"]["accuracy"] > 0.9
    machine.run(reader.text("tar -xzf"), project)
    assert (project / "constraints.txt").read_text() == (ROOT / "constraints.txt").read_text()


def from_a_git_url(reader, machine):
    machine.run(reader.text("pip install git+", {URL: machine.checkout.as_uri()}))
    np.savez(machine.work / "arrays.npz", x=np.eye(8, dtype="float32"), y=np.arange(8) % 2)
    assert "finished at step 2" in machine.train("arrays.npz")
    assert_gives_the_same_examples(machine)


def with_make_demo(reader, machine):
    (machine.checkout / ".venv").symlink_to(machine.venv)
    demo = machine.checkout / "configs/demo.yaml"
    whole = demo.read_text()
    short = whole.replace("steps: 1600", "steps: 2").replace("/u*.py", "/this.py")
    demo.write_text(short.replace('prompt: "def "', "prompt: null"))
    assert "finished at step 2" in machine.run(reader.text("make demo"), machine.checkout)
    demo.write_text(whole)
    assert str(machine.checkout) in machine.python("import jaxresume; print(jaxresume.__file__)")
    assert_gives_the_same_examples(machine)


def assert_gives_the_same_examples(machine):
    copied = json.loads(machine.run("jaxresume examples my-project --json"))
    assert (copied["written"], copied["different"]) == ([], [])
    assert "tpu_scripts/jaxresume-source.tar.gz" in copied["identical"]


def with_text(reader, machine):
    machine.run(reader.text("--editable '.[text]'"), machine.checkout)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["the cat"]}), machine.work / "in.parquet")
    word_tokenizer(machine.work / "tokenizer.json")
    machine.run("jaxresume prepare in.parquet --out tokens --tokenizer tokenizer.json --workers 1")
    assert documents(machine.work / "tokens")[0][:2] == [1, 2]


def with_datasets(reader, machine):
    machine.run(reader.text("jaxresume[datasets] @", {URL: machine.checkout.as_uri()}))
    machine.python(SAVE_A_DATASET)
    assert "finished at step 2" in machine.train("table")


def with_images(machine):
    """By the command that the refusal gives."""
    for number in range(4):
        (machine.work / f"pictures/{number}").mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(machine.work / f"pictures/{number}/a.png")
    refusal = machine.train("pictures", exits=2)
    machine.run(re.search(r"Run (pip install 'pillow\S+') to get the extra \[images\]", refusal)[1])
    assert "finished at step 2" in machine.train("pictures")


def with_tokamax(reader, machine):
    machine.run(reader.text(".whl[tokamax]"))
    machine.python(IMPORT_THE_KERNEL)


@pytest.fixture(scope="module")
def resolve(tmp_path_factory):
    """With the TPU workers' version of uv. Unlike pip, uv resolves without downloading wheels."""
    folder = tmp_path_factory.mktemp("uv")
    version = re.search(r"UV_VERSION=(\S+)", (ROOT / "tpu_scripts/train.sh").read_text())[1]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    subprocess.run([*install, f"uv=={version}"], check=True)
    command = [folder / "bin/uv", "pip", "compile", "--constraint", "constraints.txt"]
    command += ["--python", sys.executable, "--python-platform", "x86_64-manylinux_2_35"]

    def resolve(*arguments, stdin=""):
        options = {"capture_output": True, "text": True, "timeout": 1200}
        return subprocess.run([*command, *arguments], cwd=ROOT, input=stdin, **options)

    return resolve


@pytest.mark.parametrize(
    ("extra", "package"),
    [("cuda12", "jax-cuda12-plugin"), ("cuda13", "jax-cuda13-plugin"), ("tpu", "libtpu")],
)
def test_the_extra_for_an_accelerator_resolves(resolve, extra, package):
    if extra == "tpu" and "No solution found" in resolve("-", stdin=package).stderr:
        pytest.skip("the package index does not have the libtpu that constraints.txt names")
    resolved = resolve("pyproject.toml", "--extra", extra)
    assert resolved.returncode == 0, resolved.stderr
    assert f"\n{package}==" in resolved.stdout
