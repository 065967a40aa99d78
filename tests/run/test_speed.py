import itertools
import json
import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.cli.main import app
from jaxresume.run.tracking import speed
from jaxresume.run.tracking.speed import peak_flops
from jaxresume.tools.history import history
from jaxresume.tools.report import report
from tests.support.configs import mlp_config
from tests.support.loops import loop


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("TPU v4", 275),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v6 lite", 918),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA L4", 121),
    ],
)
def test_the_peak_follows_from_the_kind_of_device(kind, teraflops):
    assert peak_flops(kind) == teraflops * 1e12


@pytest.mark.parametrize(
    "kind",
    ["cpu", "TPU v4 lite", "NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"],
)
def test_the_peak_of_another_device_is_not_guessed(kind):
    assert peak_flops(kind) is None


def test_progress_the_history_and_the_report_show_tokens_a_second_and_mfu(run_dir, tmp_path):
    told = []
    known = {"tokens_per_example": 100, "flops_per_example": 2e3, "peak_flops": 1e6}
    loop(run_dir, on_step=told.append, **known)
    last = told[-1]
    assert last.tokens_per_second == pytest.approx(100 * last.examples_per_second)
    assert last.mfu == pytest.approx(last.examples_per_second * 2e3 / (4 * 1e6))  # four devices

    first, *_, row = history(run_dir, speed=True)
    assert "speed" not in first
    assert row["speed"]["mfu"] == pytest.approx(last.mfu, rel=1e-4)
    assert row["speed"]["tokens_per_second"] == pytest.approx(last.tokens_per_second, rel=1e-4)
    assert not any("speed" in row for row in history(run_dir))

    def printed(*flags):
        return CliRunner().invoke(app, ["history", str(run_dir), *flags]).output.splitlines()[-1]

    assert json.loads(printed("--json", "--speed")) == row
    shown = r"[\d,]+ tokens/s, MFU [\d.]+%"
    assert re.search(shown, printed("--speed"))
    report(run_dir, tmp_path / "report.html")
    assert re.search(shown, (tmp_path / "report.html").read_text())


def test_there_is_no_mfu_where_the_peak_is_not_known(run_dir):
    told = []
    loop(run_dir, on_step=told.append, flops_per_example=lambda batch: 1 / 0)
    assert told[-1].examples_per_second > 0
    assert told[-1].mfu is None


def test_the_trainer_counts_the_operations_of_a_task_that_does_not_state_them(tmp_path):
    told = []
    jr.train(mlp_config(tmp_path), ["log.peak_flops=1e9", "train.epochs=1"], on_step=told.append)
    forward = 2 * (6 * 48 + 48 * 16 + 16 * 3)
    assert told[-1].mfu == pytest.approx(told[-1].examples_per_second * 3 * forward / 4e9)


@pytest.mark.parametrize("value", [0, -1.0, float("nan"), "fast", True])
@pytest.mark.parametrize("name", ["flops_per_example", "peak_flops"])
def test_a_figure_that_is_no_positive_number_is_refused(run_dir, name, value):
    with pytest.raises(jr.Refused, match=f"{name} must be a number above 0"):
        loop(run_dir, **{name: value})


def test_each_step_counts_the_work_of_its_own_shape(monkeypatch, caplog):
    monkeypatch.setattr(speed, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    asked = []

    def flops(batch):
        asked.append(batch[0]["tokens"].shape[1])
        return 10 * asked[-1]

    meter = speed.Speedometer(Mesh(jax.devices()[:1], ("rows",)), None, flops, 1000)
    for shape in [(4, 3), (2, 9), (4, 3)]:  # The loop is some steps ahead of the device.
        meter.note_batch(({"tokens": np.zeros(shape)}, None))
    *_, last = map(meter.after_step, (4, 6, 10))
    assert last == (6 / 2, (2 * 8 + 4 * 2) / 2, (2 * 90 + 4 * 30) / 2 / 1000)
    assert (asked, caplog.messages) == ([3, 9], [])

    for length in range(10, 60):
        meter.note_batch(({"tokens": np.zeros((1, length))}, None))
    (warning,) = caplog.messages
    assert "20 different shapes" in warning
