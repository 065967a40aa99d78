"""A check counts this machine's GPUs without opening one."""

import json
import os

import pytest

from tests.tpu.cloud import write_program

pytestmark = [pytest.mark.process, pytest.mark.full]


def test_the_visible_gpus_are_counted(train, tmp_path, loopback_only):
    write_program(tmp_path / "bin/nvidia-smi", r"printf 'GPU %s: NVIDIA H100\n' 0 1 2 3")
    (plugin := tmp_path / "jax_cuda13_plugin-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: jax-cuda13-plugin\nVersion: 1\n")
    env = {
        "JAX_PLATFORMS": None,
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "1,3",
    }
    found = json.loads(train("--check", "--json", env=env, prefix=loopback_only).ends(0).out)
    assert (found["platform"], found["devices"]) == ("gpu", 2)
