import json
import re

import pytest

from tests.docs import markdown
from tests.docs.markdown import ROOT
from tests.support.configs import write_config
from tests.support.editable import config_for, write_task

PAGE = "docs/reference/guarantees.md"


def test_each_promise_names_tests_that_exist():
    promises = (ROOT / PAGE).read_text().partition("\n## What is promised\n")[2]
    rows = [row for row in re.findall(r"^\| .* \| (.*) \|$", promises, re.M) if row != "Tests"]
    assert rows
    for name in (name.strip("`") for row in rows for name in row.split(", ")):
        path = ROOT / "tests" / name
        files = path.glob("test_*.py") if name.endswith("/") else [path]
        assert any("\ndef test_" in file.read_text() for file in files), name


@pytest.mark.process
@pytest.mark.full
def test_changes_are_reported_refused_and_allowed(reader, processes):
    def write(steps, *edits):
        write_task(reader.folder / "code", *edits)
        write_config(reader.folder, config | {"train": {"steps": steps}})

    def train(*arguments):
        return processes.train("config.yaml", *arguments, cwd=reader.folder)

    config = config_for(reader.folder)
    write(2)
    train().ends(0)

    write(4)
    assert "optimizer.learning_rate: 0.001 -> 0.0003" in reader.run("learning_rate=0.0003")
    config["optimizer"] = {"learning_rate": 0.0003}

    # The edits change the file's size too, so that Python never takes its old bytecode.
    write(6, ("jax.nn.relu", "jax.numpy.tanh"))
    operations = {"tanh; gone: custom_jvp_call, gt, max": "...tanh...gone: ..."}
    reader.shows("THIS RESUME IS NOT EXACT", train().ends(0).err, operations)

    write(8)
    assert "Adding or changing a metric" in train("train.strict=true").ends(2).err
    reader.run("--allow-change step.code")

    status = processes.jaxresume("status", config["run_dir"], "--json").ends(0)
    first, *resumes = json.loads(status.out)["attempts"]
    verdicts = [attempt["code"]["verdict"] for attempt in resumes]
    assert (first["code"], verdicts) == (None, ["same", "changed", "changed with consent"])
    assert set(verdicts) <= set(markdown.code_spans(PAGE))
