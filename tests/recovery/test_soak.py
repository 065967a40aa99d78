"""SIGKILL six kinds of run 200 times in all, at random moments, while they save after each step."""

import grain
import numpy as np
import optax
import pytest
from flax import nnx

import jaxresume as jr
from tests.recovery.soak import InBucket, Soak
from tests.support import spikes
from tests.support.bucket import s3_bucket  # noqa: F401
from tests.support.configs import mlp_config

pytestmark = pytest.mark.process
full = pytest.mark.full


def pipeline_task():
    """A pipeline with random noise, a filter and a shuffle buffer, all of which must resume."""
    x = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
    records = (
        grain.MapDataset.source(x)
        .seed(0)
        .shuffle()
        .repeat()
        .random_map(lambda row, rng: {"x": row, "y": np.float32(row.sum() + rng.normal())})
        .to_iter_dataset(grain.ReadOptions(num_threads=0))
        .filter(lambda record: abs(record["y"]) < 3)
    )
    batches = grain.experimental.WindowShuffleIterDataset(records, window_size=20, seed=1).batch(8)

    def loss(model, batch, rngs):
        return jr.Loss(optax.huber_loss(model(batch["x"])[:, 0], batch["y"]))

    return jr.Task(model=lambda rngs: nnx.Linear(3, 1, rngs=rngs), loss=loss, train=batches)


@pytest.mark.parametrize("kills", [10, pytest.param(60, marks=full)])
def test_one_host(processes, tmp_path, kills):
    assert Soak(processes, tmp_path, mlp_config(tmp_path)).run(kills) > 0


@full
def test_two_hosts(processes, tmp_path, loopback_only):
    config = mlp_config(tmp_path) | {"mesh": {"data": 1, "fsdp": 2}}
    assert Soak(processes, tmp_path, config, host_count=2, namespace=loopback_only).run(25) > 0


@full
def test_in_s3(processes, tmp_path, s3_bucket):  # noqa: F811
    Soak(processes, tmp_path, mlp_config(tmp_path), InBucket(tmp_path, s3_bucket)).run(25)


@full
def test_lora(processes, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(3000)))
    config = {
        "task": {"name": "llama", "layers": 1, "heads": 2, "width": 16, "hidden": 32},
        "data": {"train": str(tmp_path / "text.txt"), "sequence_length": 16, "batch_size": 4},
        "train": {"lora": {"rank": 2}},
    }
    soak = Soak(processes, tmp_path, config)
    assert soak.run(30) > 0
    assert len(soak.place.names("frozen")) == 1


@full
def test_a_grain_pipeline(processes, tmp_path):
    config = {"task": {"name": f"{__name__}:pipeline_task"}, "data": {"batch_size": 8}}
    assert Soak(processes, tmp_path, config).run(30) > 0


@full
def test_recoveries_from_spikes(processes, tmp_path):
    """Each epoch has a poisoned record, and so a recovery."""
    config = spikes.task_config(tmp_path / "run")
    config["train"]["on_spike"] = spikes.POLICY | {"limit": 100}
    soak = Soak(processes, tmp_path, config)
    assert soak.run(30, also_after="recoveries") > 0
    assert spikes.outcomes(soak.place.url) == spikes.outcomes(soak.baseline)
    assert len(spikes.outcomes(soak.baseline)) >= 20
