"""`pytest -m gpu`. The test process stays on the CPU; the processes that it starts do not."""

import importlib.util
import signal

import pytest

from tests.support.processes import Processes
from tests.support.runs import assert_same_run, history, lines, steps

pytestmark = [pytest.mark.gpu, pytest.mark.process]

ON_GPU = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
GPT = (
    "configs/demo.yaml",
    "task={name: gpt, layers: 2, heads: 4, width: 256, dropout: 0.1}",
    "data.batch_size=32",
    "train={steps: 60, microbatch_size: 16}",
    "checkpoint={every_steps: 20}",
    "eval={every_steps: 30}",
)


@pytest.fixture(scope="module", autouse=True)
def _needs_a_gpu():
    with Processes() as processes:
        if processes.python("-c", "import jax; jax.devices()", env=ON_GPU).popen.wait():
            pytest.skip("JAX finds no GPU here")


@pytest.mark.parametrize(
    "more",
    [
        "train.precision=float32",
        "train.precision=bfloat16",
        "train.precision=bfloat16 task.remat=true",
    ],
)
def test_kill_and_resume_is_bit_for_bit(processes, tmp_path, run_dir, more):
    def train(directory, *faults):
        # Compiled anew each time, as on a new machine: a cache would hide autotuning.
        env = {**ON_GPU, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        overrides = (*more.split(), f"run_dir={directory}")
        return processes.train(*GPT, *overrides, env=env, faults=faults)

    baseline = train(tmp_path / "baseline")
    train(run_dir, ["step", 7, "SIGTERM"]).ends(75)
    train(run_dir, ["os.rename", r"/40\.saving$", "SIGKILL"]).ends(-signal.SIGKILL)
    assert "run again: identical" in train(run_dir).ends(0).err
    print(baseline.ends(0).err, lines(tmp_path / "baseline", "saves"))
    assert_same_run(run_dir, tmp_path / "baseline")


def test_from_gpu_to_cpu_and_back_the_order_is_the_same(processes, tmp_path, run_dir):
    baseline = processes.train(*GPT, f"run_dir={tmp_path}/baseline", env=ON_GPU)
    for env, stop in ((ON_GPU, 7), ({}, 12), (ON_GPU, 60)):
        faults = [["step", stop, "SIGTERM"]]
        processes.train(*GPT, f"run_dir={run_dir}", env=env, faults=faults).ends(75)
        assert steps(run_dir)[-1] == stop
    baseline.ends(0)
    for row, expected in zip(history(run_dir), history(tmp_path / "baseline"), strict=True):
        assert row["batch"] == expected["batch"]
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-2)


def test_the_loop_goes_on_while_a_save_is_written(processes, run_dir):
    """About 300 MB of state. No clock decides: steps must finish between a save's two ends."""
    larger = ("task.layers=8", "task.width=512", "train.steps=400", "checkpoint.every_steps=100")
    processes.train(*GPT, *larger, "data.eval=null", f"run_dir={run_dir}", env=ON_GPU).ends(0)
    times = [row["time"] for row in lines(run_dir, "history")]
    for save in lines(run_dir, "saves")[:-1]:
        meanwhile = sum(time < save["time"] for time in times[save["step"] :])
        print(save, f"{meanwhile} steps meanwhile")
        assert meanwhile > 3


def test_out_of_memory_suggests_a_microbatch_size(processes, run_dir):
    huge = ("data.sequence_length=8192", "data.batch_size=256", "train.microbatch_size=null")
    whole = (*GPT, *huge, "task.attention=xla")
    err = processes.train(*whole, f"run_dir={run_dir}", env=ON_GPU).ends(1).err
    assert "train.microbatch_size=128" in err
    assert "Traceback" not in err


@pytest.mark.parametrize("name", ["blockwise", "tokamax"])
def test_a_kernel_gives_the_reference_and_the_same_bits_each_time(processes, name):
    if name == "tokamax" and not importlib.util.find_spec("tokamax"):
        pytest.skip("needs the tokamax extra")
    env = {**ON_GPU, "XLA_FLAGS": "--xla_gpu_deterministic_ops=true"}
    command = ("-m", "tests.support.attention", name)
    first, second = (processes.python(*command, env=env).ends(0).out for _ in range(2))
    assert first
    assert first == second


def test_the_cudnn_kernel_gives_the_losses_of_the_default(processes, tmp_path, run_dir):
    fast = (*GPT, "train.precision=bfloat16", "train.deterministic=false", "train.steps=10")
    plain = processes.train(*fast, f"run_dir={tmp_path}/plain", env=ON_GPU)
    processes.train(*fast, "task.attention=cudnn", f"run_dir={run_dir}", env=ON_GPU).ends(0)
    plain.ends(0)
    losses = [[row["loss"] for row in history(run)] for run in (run_dir, tmp_path / "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
