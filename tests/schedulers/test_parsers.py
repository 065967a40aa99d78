"""The recipes meet their schedulers' parsers, with only loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT

SKY = shutil.which("sky", path=f"{sys.prefix}/schedulers/bin") or shutil.which("sky")

pytestmark = [
    pytest.mark.process,
    pytest.mark.full,
    pytest.mark.skipif(not SKY, reason="SkyPilot is missing: run `make test-full`"),
]


@pytest.fixture
def parse(loopback_only, tmp_path):
    def parse(tool, *edits):
        """What the tool makes of its recipe, and then of the recipe with each edit."""
        text = (ROOT / f"examples/{tool}.yaml").read_text()
        assert all(old in text for old, _ in edits)
        command = [Path(SKY).with_name("python"), Path(__file__).with_name("parsers.py"), tool]
        env = {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        ended = subprocess.run(
            [*loopback_only, *command],
            input=json.dumps([text, *(text.replace(*edit) for edit in edits)]),
            env={**env, "PATH": os.environ["PATH"]},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert ended.returncode == 0, ended.stderr
        return json.loads(ended.stdout.splitlines()[-1])

    return parse


def test_skypilot_takes_its_recipe_and_recovers_only_from_75(parse):
    misspelt = [(f"{key}:", f"{key}x:") for key in ("workdir", "use_spot", "recover_on_exit_codes")]
    one, many, *wrong = parse("skypilot", ("num_nodes: 1", "num_nodes: 4"), *misspelt)
    assert one == {"nodes": 1, "recovers": [[75], [137, 75]]}
    assert many == {**one, "nodes": 4}
    for found, (_, key) in zip(wrong, misspelt, strict=True):
        assert key[:-1] in found["error"]


def test_the_models_of_jobset_take_its_recipe(parse):
    words = ["maxRestarts", "onJobFailureMessagePatterns", "onExitCodes", "fieldPath"]
    words += ["terminationGracePeriodSeconds", "FailJobSet", "Never", "Indexed"]
    edits = [("replicas: 1", "replicas: 4"), *((word, f"{word}x") for word in words)]
    one, many, *wrong = parse("jobset", *edits)
    assert (one, many) == ({"nodes": 1}, {"nodes": 4})
    for found, word in zip(wrong, words, strict=True):
        assert "error" in found, word
