"""The README's three jobs, and what it shows of the demo."""

import signal

import pytest

from tests.support.runs import history, lines, steps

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
