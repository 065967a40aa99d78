"""SIGKILL while a frozen copy is written, repaired or pruned. Each run ends on the same bits."""

import json
import os
import signal

import pytest

import jaxresume as jr
from jaxresume.tools.drill.drill import drill
from jaxresume.tools.verify import verify
from tests.support.configs import mlp_config
from tests.support.frozen_loop import copies, expected, loop
from tests.support.runs import bits, flip_a_bit, largest_file, steps

pytestmark = pytest.mark.process

full = pytest.mark.full
COPY = "/frozen/[0-9a-f]{16}"


@pytest.fixture
def kill_at(processes, run_dir):
    def launch(event, pattern, **options):
        arguments = (run_dir, json.dumps(options), json.dumps([[event, pattern, "SIGKILL"]]))
        process = processes.python(
            "-m", "tests.support.frozen_loop", "", 1, 0, *arguments, devices=2
        )
        process.ends(-signal.SIGKILL)

    return launch


def assert_ends_well(run_dir, **options):
    assert bits(loop(run_dir, **options).state) == bits(expected()) == bits(jr.restore(run_dir))
    assert verify(run_dir).ok
    assert sorted(os.listdir(run_dir / "checkpoints")) == ["6", "8"]
    assert [len(path.name) for path in copies(run_dir)] == [16]
    assert not (run_dir / "damaged").exists()


@pytest.mark.parametrize(
    ("event", "pattern", "committed"),
    [
        pytest.param("os.mkdir", rf"{COPY}\.saving", False, marks=full),
        pytest.param("os.rename", rf"{COPY}\.saving\.orbax-checkpoint-tmp$", False, marks=full),
        pytest.param("os.rename", rf"{COPY}\.saving/manifest\.json", False, marks=full),
        ("os.rename", rf"{COPY}\.saving$", False),
        pytest.param("os.mkdir", r"/2\.saving", True, marks=full),
        pytest.param("os.rename", r"/2\.saving$", True, marks=full),
    ],
)
def test_a_kill_around_the_first_save(kill_at, run_dir, event, pattern, committed):
    kill_at(event, pattern)
    assert steps(run_dir) == []
    assert any(len(path.name) == 16 for path in copies(run_dir)) == committed
    assert_ends_well(run_dir)


@full
def test_the_copy_of_a_run_that_never_saved_goes_when_it_starts_with_other_weights(
    kill_at, run_dir
):
    kill_at("os.rename", r"/2\.saving$", seed=1)
    assert_ends_well(run_dir)


@full
@pytest.mark.parametrize("pattern", [f"{COPY}$", rf"{COPY}\.saving$"])
def test_a_kill_while_the_copy_is_repaired(kill_at, run_dir, pattern, caplog):
    loop(run_dir, stop_at=5)
    flip_a_bit(largest_file(*copies(run_dir)))
    kill_at("os.rename", pattern)
    assert_ends_well(run_dir)
    assert "resuming from step 5" in caplog.text


@full
@pytest.mark.parametrize(
    ("event", "pattern"), [("os.rename", f"{COPY}$"), ("shutil.rmtree", rf"{COPY}\.deleting$")]
)
def test_a_kill_while_a_copy_is_pruned(kill_at, run_dir, event, pattern):
    loop(run_dir, stop_at=2)
    kill_at(event, pattern, frozen=["base/rows"])
    assert (steps(run_dir), len(copies(run_dir))) == ([4, 6], 2)
    assert verify(run_dir).ok
    assert_ends_well(run_dir, frozen=["base/rows"])


@full
def test_a_lora_run_passes_the_drill(tmp_path):
    verdict = drill(mlp_config(tmp_path), ["train.lora={rank: 2, targets: [layers/1]}"])
    assert verdict.passed, verdict
