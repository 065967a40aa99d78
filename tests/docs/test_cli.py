import json
import re

import pytest
import typer

from jaxresume.cli.main import app
from tests.docs import markdown

PAGE = "docs/reference/cli.md"
pytestmark = [pytest.mark.process, pytest.mark.full]


def keys_in_the_table_after(words):
    table = (markdown.ROOT / PAGE).read_text().partition(words)[2].split("\n\n")[1]
    first_cells = (line.split("|")[1] for line in table.splitlines())
    return {key for cell in first_cells for key in re.findall(r"`(\w+)`", cell)}


def test_every_command_is_listed_and_takes_json():
    commands = typer.main.get_command(app).commands
    listed = re.findall(r"^\| \[`(\w+) ", (markdown.ROOT / PAGE).read_text(), re.MULTILINE)
    assert set(listed) == set(commands)
    assert all(any("--json" in x.opts for x in command.params) for command in commands.values())


def test_train_and_history(reader):
    reader.run("train.epochs=2")
    assert len(reader.run("$ jaxresume history").splitlines()) == 1 + 126
    lines = reader.start("jaxresume history runs/own_task --json --speed").ends(0).out.splitlines()
    fields = {key for line in lines for key in json.loads(line)}
    assert fields == keys_in_the_table_after("each line is a JSON object")


def test_check(reader):
    printed = reader.run("--check --target v5e-16")
    assert "16 x tpu on 4 hosts: data 16" in printed
    as_json = reader.start("jaxresume train configs/own_task.yaml --check --json").ends(0).out
    assert set(json.loads(as_json)) == keys_in_the_table_after("the summary is one object")
    assert not (reader.folder / "runs").exists()
