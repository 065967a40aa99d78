"""How a config spells a ramp, and what is refused before the first step."""

import jax
import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.errors import Refused
from jaxresume.job import prepare
from jaxresume.tools.plan.abstract import abstract_step
from jaxresume.training import hardware
from jaxresume.training.program import Program
from tests.support.configs import mlp_config

TEXT = """
run_dir: run
task: {name: mlp}
data: {batch_ramp: {1001: 128, 1: 64}}
train: {steps: 5}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config.yaml").write_text(TEXT)
    return tmp_path / "config.yaml"


@pytest.mark.parametrize(
    ("overrides", "ramp", "last"),
    [
        ([], {1: 64, 1001: 128}, 128),
        (["data.batch_size=128"], {1: 64, 1001: 128}, 128),
        (['data.batch_ramp={"1": 8, "10": 32, "9": 16}'], {1: 8, 9: 16, 10: 32}, 32),
        (["data.batch_ramp.1001=256"], {1: 64, 1001: 256}, 256),
        (["data.batch_ramp.1001=null", "data.batch_ramp.501=96"], {1: 64, 501: 96}, 96),
        (['data.batch_ramp={"1": 8, "9": 16}', "data.batch_ramp.9=32"], {1: 8, 9: 32}, 32),
        (["data.batch_ramp=null", "data.batch_ramp.1=8"], {1: 8}, 8),
        (["data.batch_ramp={}", "data.batch_size=4"], None, 4),
        (["data.batch_ramp=null", "data.batch_size=4"], None, 4),
    ],
)
def test_a_ramp_comes_from_yaml_json_and_overrides(file, overrides, ramp, last):
    config = load(file, overrides)
    assert (config.data.batch_ramp, config.data.batch_size) == (ramp, last)
    assert load(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batch_size=64", "last size of data.batch_ramp, which is 128 from step 1001"),
        ("data.batch_size=256", "or add a later step with the size 256"),
        ("data.batch_ramp={1001: 128}", "must also give the batch size from step 1"),
        ("data.batch_ramp={0: 64, 1000: 128}", "steps as its keys, which count from 1"),
        ("data.batch_ramp={1: 64, late: 128}", "steps as its keys"),
        ("data.batch_ramp={1:64,9:128}", "a space after each colon"),
        ("data.batch_ramp=[64, 128]", "must give the batch size from each step on"),
        ("data.batch_ramp.1=0", "whole numbers of 1 or more"),
        ("data.batch_ramp.1=true", "whole numbers of 1 or more"),
        ("data.batch_ramp.1=6.5", "whole numbers of 1 or more"),
        ("data.batch_ramp.1000=null", "no entry for step 1000. It has the steps 1, 1001"),
        ("data.batch_ramp={1: 64, 9: }", "whole numbers of 1 or more"),
        ('data.batch_ramp={1: 64, "1": 128}', "must name each step only once"),
        ("data.batch_ramp.1001=0", r"^command line: .*, not {1: 64, 1001: 0}"),
        ("train.microbatch_size=128", "each size of data.batch_ramp, which is 64 from step 1"),
    ],
)
def test_a_ramp_that_cannot_hold_is_refused_in_one_line(file, override, message):
    with pytest.raises(Refused, match=message) as refusal:
        load(file, [override])
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "overrides", [[], ["train.fixed_reduction=true", "train.microbatch_size=2"]]
)
def test_a_size_that_the_mesh_cannot_take_is_refused_however_late_it_comes(tmp_path, overrides):
    job = prepare(mlp_config(tmp_path), ["data.batch_ramp={1: 8, 900: 6, 1001: 16}", *overrides])
    with pytest.raises(
        Refused, match=r"data.batch_ramp has the size 6 from step 900. .* 4 devices"
    ):
        Program(job.task, job.config, jax.devices()[:4])


def test_a_pipeline_of_the_tasks_own_cannot_be_ramped(tmp_path):
    (tmp_path / "task.py").write_text(
        "import grain, jaxresume as jr\n"
        "def make():\n"
        "    batches = grain.MapDataset.range(64).batch(16).to_iter_dataset()\n"
        "    return jr.Task(model=print, loss=print, train=batches)\n"
    )
    config = {
        "run_dir": str(tmp_path / "run"),
        "task": {"name": f"{tmp_path}/task.py:make"},
        "data": {"batch_ramp": {1: 8, 3: 16}},
        "train": {"steps": 4},
    }
    with pytest.raises(Refused, match="cannot change the batches of the task's own pipeline"):
        jr.train(config)
    assert not (tmp_path / "run").exists()


def test_a_plan_and_the_advice_on_memory_fit_every_size(tmp_path):
    job = prepare(mlp_config(tmp_path), ["data.batch_ramp={1: 24, 5: 64, 9: 16}"])
    assert abstract_step(job.task, job.config, jax.devices()[:1]).batch["x"].shape == (64, 6)
    assert "train.microbatch_size=8," in hardware.memory_advice(job.config, 1, [])
