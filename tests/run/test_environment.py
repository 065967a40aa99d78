"""Whatever can change rounding is recorded, and a change is announced."""

import jax
import pytest

from jaxresume.run.resume import environment
from tests.support.loops import loop


@pytest.mark.parametrize("name", ["PJRT_NPROC", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE"])
def test_a_changed_variable_is_announced(run_dir, monkeypatch, caplog, name):
    monkeypatch.delenv(name, raising=False)
    loop(run_dir, stop_at=2)
    monkeypatch.setenv(name, "16")
    loop(run_dir)
    assert f'though the order will not: {name}: "" -> "16"' in caplog.text


def test_a_changed_option_of_jax_is_announced(run_dir, caplog):
    loop(run_dir, stop_at=2)
    with jax.threefry_partitionable(False):
        loop(run_dir)
    assert 'jax_threefry_partitionable: "True" -> "False"' in caplog.text


def test_what_was_not_recorded_has_not_changed(run_dir, monkeypatch, caplog):
    with monkeypatch.context() as earlier:
        earlier.setattr(environment, "_VARIABLES", ())
        earlier.setattr(environment, "_OPTIONS", ())
        loop(run_dir, crash_at=6)
    loop(run_dir)
    assert "Rounding may differ" not in caplog.text
    assert "steps 4-5 run again: identical" in caplog.text
