import pkgutil
import shutil

import jax.numpy as jnp
import pytest
from safetensors.flax import load_file

from tests.docs import markdown
from tests.support.processes import Processes
from tests.support.runs import history

PAGE = "docs/reference/checkpoints.md"
pytestmark = [pytest.mark.process, pytest.mark.full]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("checkpoints") / "a"
    with Processes() as processes:
        processes.train("configs/own_task.yaml", f"run_dir={run}", "checkpoint.every=null").ends(0)
    return run


@pytest.fixture
def run(trained, reader):
    return shutil.copytree(trained, reader.folder / "runs/a")


def test_the_commands(reader, run):
    assert len(reader.run("$ jaxresume checkpoints").splitlines()) == 1 + 2
    assert "params/hidden/kernel" in reader.run("$ jaxresume inspect")
    reader.run("$ jaxresume verify")
    assert "different in 6 of 6 leaves" in reader.run("$ jaxresume diff", exits=1)
    reader.run("--out weights.safetensors")
    assert load_file(reader.folder / "weights.safetensors")["hidden/kernel"].dtype == jnp.bfloat16


def test_from_python(reader, run):
    after = "print(params['out']['kernel'].dtype)"
    assert reader.python("params = jr.restore", after=after).out == "bfloat16\n"
    after = """
        from examples.own_task import rings

        data = rings(1000, seed=1)
        print((model(data["x"]).argmax(-1) == data["y"]).mean())
    """
    accuracy = float(reader.python("nnx.eval_shape", after=after).out)
    assert accuracy == pytest.approx(history(run)[-1]["eval"]["accuracy"])


def test_the_functions_exist():
    names = [x for x in markdown.code_spans(PAGE) if x.startswith("jaxresume.tools.")]
    assert len(names) == 5
    assert all(callable(pkgutil.resolve_name(name)) for name in names)
