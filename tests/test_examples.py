"""What the README tells people to run."""

import ast
import glob
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.tools.examples import copy_examples
from tests.support.runs import ROOT, history

pytestmark = pytest.mark.process


def test_every_shipped_config_saves_on_a_timer():
    configs = sorted(ROOT.glob("configs/*.yaml"))
    assert configs
    assert [file.name for file in configs if not load(file).checkpoint.every] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.name)
def test_an_example_uses_only_the_public_names(example):
    nodes = list(ast.walk(ast.parse(example.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    assert [module for module in modules if module.startswith("jaxresume.")] == []
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    assert {x.attr for x in attributes if getattr(x.value, "id", "") == "jr"} <= set(jr.__all__)


def test_own_loop(processes, run_dir):
    first = processes.python("examples/own_loop.py", run_dir).ends(0)
    assert float(first.out.split()[-1]) < 1e-3
    assert first.err.startswith("starting a new run")
    again = processes.python("examples/own_loop.py", run_dir).ends(0)
    assert (again.out, again.err) == (first.out, "this run has already finished, at step 785\n")


@pytest.mark.full
def test_own_pipeline(processes, run_dir):
    first = processes.python("examples/own_pipeline.py", run_dir).ends(0)
    assert float(first.out.split()[-1]) < 1e-3
    again = processes.python("examples/own_pipeline.py", run_dir).ends(0)
    assert again.out == first.out
    assert again.err.startswith("this run has already finished")


def test_own_task(processes, run_dir):
    processes.train("configs/own_task.yaml", f"run_dir={run_dir}").ends(0)
    assert history(run_dir)[-1]["eval"]["accuracy"] > 0.9


@pytest.mark.parametrize("steps", [200, pytest.param(1600, marks=pytest.mark.full)])
def test_the_demo_beats_the_entropy_of_its_bytes(processes, run_dir, steps):
    done = processes.train("configs/demo.yaml", f"run_dir={run_dir}", f"train.steps={steps}").ends(
        0
    )
    pattern = load(ROOT / "configs/demo.yaml").data.eval.replace("${stdlib}/", "")
    files = glob.glob(f"{glob.escape(sysconfig.get_path('stdlib'))}/{pattern}")
    counts = np.bincount(np.frombuffer(b"".join(Path(f).read_bytes() for f in files), np.uint8))
    shares = counts[counts > 0] / counts.sum()
    assert history(run_dir)[-1]["eval"]["loss"] < -(shares * np.log(shares)).sum() - 0.3
    assert done.out.startswith("def ")


def test_a_wheel_trains_from_outside_the_checkout(processes, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    processes.jaxresume("examples", ".", cwd=tmp_path, env=env).ends(0)
    assert os.access(tmp_path / "tpu_scripts/launch.sh", os.X_OK)
    assert copy_examples(str(tmp_path)).written == []
    advice = "from jaxresume import extras; print(extras.install_command('tpu'))"
    said = processes.python("-c", advice, cwd=tmp_path, env=env).ends(0).out
    assert said == "pip install 'jax[tpu]' to get the extra [tpu]\n"

    arguments = ("configs/demo.yaml", "train.steps=2", "data.eval=null", "eval.prompt=null")
    train = ["-v", "-m", "jaxresume", "train", *arguments]
    err = processes.python(*train, cwd=tmp_path, env=env).ends(0).err
    assert f"{tmp_path}/site/jaxresume/trainer.py" in err
    assert not re.search(re.escape(f"{ROOT}/jaxresume/"), err)
    assert len(history(tmp_path / "runs/demo")) == 2
