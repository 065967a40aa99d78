import os

import jax
import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.errors import Error
from jaxresume.run.resume.drift import Settings
from jaxresume.training import hardware
from tests.support.configs import mlp_config, write_config
from tests.support.loops import loop


@pytest.mark.parametrize(
    ("switch", "flags", "expected"),
    [
        ("true", "", True),
        ("false", "", False),
        ("true", "--xla_dump_to=x --xla_gpu_deterministic_ops=false", False),
        ("false", "--xla_gpu_deterministic_ops", True),
    ],
)
def test_a_gpu_is_deterministic_unless_told_otherwise(
    tmp_path, monkeypatch, switch, flags, expected
):
    monkeypatch.setenv("XLA_FLAGS", flags)
    config = load(mlp_config(tmp_path), [f"train.deterministic={switch}"])
    assert ("xla_gpu_deterministic_ops" in hardware.compiler_options(config, "gpu")) == expected
    assert hardware.is_deterministic(config, "tpu")
    assert hardware.compiler_options(config, "cpu") == {}


def test_a_step_that_need_not_repeat_raises_no_alarm(run_dir, caplog):
    fast = {"settings": Settings({}, deterministic=False)}
    loop(run_dir, crash_at=6, **fast)
    loop(run_dir, each=lambda run: run.log(loss=1.0), **fast)
    assert "steps 4-5 run again: the same batches" in caplog.text
    assert "NOT EXACT" not in caplog.text


@pytest.mark.parametrize(
    ("driver", "platforms", "extra"),
    [("580.65", None, "cuda13"), ("535.1", None, "cuda12"), ("580.65", "cpu", None)],
)
def test_an_unused_gpu_is_pointed_out(tmp_path, monkeypatch, caplog, driver, platforms, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA L4, {driver}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert jax.default_backend() == "cpu"
    jax.config.update("jax_platforms", platforms)
    try:
        hardware.warn_of_an_unused_gpu()
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert (f"pip install -e '.[{extra}]'" in caplog.text) if extra else not caplog.text


def test_out_of_memory_suggests_a_microbatch_size(tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import jax.numpy as jnp, jaxresume as jr\nfrom flax import nnx\n"
        "def loss(model, batch, rngs):\n"
        "    grid = jnp.arange(2.0**20)[:, None] * jnp.arange(2.0**24)\n"
        "    wide = model(batch['x'])[:, :, None] * grid\n"
        "    return jr.Loss(jnp.cumsum(wide, axis=2)[:, 0, -1])\n"
        "def make(): return jr.Task(lambda rngs: nnx.Linear(6, 1, rngs=rngs), loss)\n"
    )
    with pytest.raises(Error, match=r"ran out of memory.*train\.microbatch_size=8,"):
        jr.train({**mlp_config(tmp_path), "task": {"name": f"{tmp_path}/greedy.py:make"}})


def test_threads_are_pinned_for_a_config_under_a_tilde(tmp_path, monkeypatch):
    write_config(tmp_path, mlp_config(tmp_path))
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.setattr(hardware.xla_bridge, "backends_are_initialized", lambda: False)
    fixed = ["train.fixed_reduction=true", "train.microbatch_size=4"]
    hardware.pin_cpu_threads("~/config.yaml", fixed)
    assert int(os.environ["PJRT_NPROC"]) >= 8
