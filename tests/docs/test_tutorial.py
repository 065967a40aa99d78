"""The tutorial, from its first line to its last, at its real size."""

import pytest
from safetensors.numpy import load_file

from tests.support.runs import bits, saved_state

PAGE = "docs/tutorial.md"
NOT_RUN = {"python3 -m venv": "test_install.py installs the project in a new environment."}
pytestmark = [pytest.mark.process, pytest.mark.full]


def test_the_tutorial(reader):
    runs = reader.folder / "runs"
    reader.save("run_dir: runs/first", "tutorial.yaml")
    reader.start(reader.text("kill -9")).ends(0)
    reader.run("resuming from step")
    reader.run("jaxresume status")
    reader.start("jaxresume report runs/first").ends(0)
    reader.run("run_dir=runs/unbroken")
    assert len(reader.run("jaxresume records").splitlines()) == 1 + 16
    reader.run("jaxresume fork", exits=2)
    reader.run("--allow-change", exits=1)
    listed = reader.start("jaxresume runs runs/").ends(0).out
    assert all(word in listed for word in ("first", "unbroken", "slower", "learning_rate"))
    reader.run("jaxresume sample")
    exported = load_file(reader.folder / "weights.safetensors")
    assert bits(exported) == bits(saved_state(runs / "slower")["params"])
