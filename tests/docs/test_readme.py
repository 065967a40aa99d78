"""The README's three jobs, and what it shows of the demo."""

import os
import signal

import pytest

from tests.docs import pretraining
from tests.docs.tiny_models import write_chat_model
from tests.support.configs import write_config
from tests.support.runs import history, lines, steps
from tests.tpu.conftest import cloud  # noqa: F401

PAGE = "README.md"
NOT_RUN = {"make demo": "test_install.py runs `make demo`, and .ci/run runs `make test`."}
pytestmark = [pytest.mark.process, pytest.mark.full]

LOOP_NEEDS = """
    import grain, jax, jax.numpy as jnp, numpy as np

    source = grain.MapDataset.source(np.arange(640, dtype="float32"))
    state = jnp.zeros(())
    train_step = jax.jit(lambda state, batch: (state + batch.sum(), batch.mean()))
"""


def test_the_demo_resumes_after_a_kill(reader):
    run, demo = reader.folder / "runs/demo", "jaxresume train configs/demo.yaml"
    killed = reader.start(demo)
    killed.until(lambda: steps(run) and lines(run, "history")[-1]["step"] > steps(run)[-1] + 1)
    killed.send(signal.SIGKILL).ends(-signal.SIGKILL)
    resumed = reader.start(demo)
    resumed.until(lambda: "run again" in resumed.err)
    reader.shows("resuming from step", resumed.err)


def test_a_loop_of_your_own(reader):
    for _ in range(2):
        done = reader.python("jr.Run", before=LOOP_NEEDS, after="print(int(run.state))")
        assert done.out == f"{sum(range(640))}\n"
    assert len(history(reader.folder / "runs/a")) == 10


def test_a_fine_tune(reader):
    write_chat_model(reader.folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    reader.run("smollm2_chat.yaml")
    assert steps(reader.folder / "runs/smollm2_chat")[-1] == 30
    assert set(os.listdir(reader.folder / "models/pirate")) >= pretraining.EXPORTED


def test_pretraining_on_a_stand_in_cloud(reader, bucket, cloud):  # noqa: F811
    pretraining.write_inputs(reader.folder)
    config = pretraining.tiny("llama_1b")
    config["task"].update(kv_heads=1, hidden=32)
    config["train"].update(steps=3)
    config["optimizer"].update(warmup_steps=1)
    write_config(cloud.work, config)
    smaller = {"gs://my-bucket": bucket.url, "0.001": "0.1", "configs/llama_1b": "config"}
    prepare, launch, status = reader.commands("tpu_scripts/launch.sh", smaller)
    reader.start(prepare, bucket).ends(0)
    cloud.attempts_do(pretraining.worker("[]"))
    pretraining.run_script(cloud, launch, "--poll=1", **bucket.options).ends(0)
    assert cloud.is_empty()
    assert "finished" in reader.start(status, bucket).ends(0).out
