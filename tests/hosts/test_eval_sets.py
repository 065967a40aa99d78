"""Hosts may keep an evaluation set where they like, but must agree on what it holds."""

import math
import shutil

import pytest

from tests.support import hosts
from tests.support.configs import write_config
from tests.support.runs import history
from tests.tokens.stores import write

pytestmark = [pytest.mark.process, pytest.mark.full]


def test_a_set_at_another_path_on_each_host(processes, loopback_only, tmp_path, run_dir):
    text = write(tmp_path / "text.txt", "the cat sat on the mat. " * 9)
    code = write(tmp_path / "code.txt", "print('猫')\n" * 7)
    config = {
        "run_dir": str(run_dir),
        "task": {"name": "gpt", "layers": 1, "heads": 2, "width": 8},
        "data": {"train": text, "batch_size": 4, "sequence_length": 8},
        "train": {"steps": 2},
        "eval": {"sets": {"code": code, "text": text}, "patience": 2},
        "checkpoint": {"keep_best": 1, "best_metric": "code/bits_per_byte"},
    }

    def start(*of_host_1):
        path, each = write_config(tmp_path, config), {1: {"overrides": of_host_1}}
        return hosts.start(processes, loopback_only, 2, path, each=each)

    refused = start(f"eval.sets.code={text}").ends(2)
    assert "disagree on the evaluation set code" in refused[0].err
    copy = shutil.copy(code, tmp_path / "copy.txt")
    start("eval.sets=null", f"eval.sets.text={text}", f"eval.sets.code={copy}").ends(0)
    found = history(run_dir)[-1]["eval"]
    assert found["code/bits_per_byte"] == pytest.approx(found["code/loss"] / math.log(2))
