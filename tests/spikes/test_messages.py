"""What a person reads in the morning, after a run has met spikes."""

import jax.numpy as jnp
import pytest

import jaxresume as jr
from jaxresume.errors import Diverged
from tests.support.spikes import POLICY, loop, stream


@pytest.mark.full
def test_a_gap_that_reaches_the_end_is_not_called_an_earlier_finish(tmp_path, caplog):
    caplog.set_level("INFO", "jaxresume")
    loop(tmp_path, stream([19], batches=20))
    assert "no step is left to make: the run ends at step 15" in caplog.text
    assert "already finished" not in caplog.text
    loop(tmp_path, stream([19], batches=20))
    assert "already finished, at step 15" in caplog.text


@pytest.mark.full
def test_a_state_of_one_array_is_named_when_it_is_not_finite(tmp_path, caplog):
    for steps in (1, 2):
        with jr.Run(tmp_path, jnp.zeros(2), stream(), steps=steps) as run:
            for _ in run:
                run.state = run.state + jnp.inf
    assert "Checkpoint 1 holds values that are not finite: the state" in caplog.text


@pytest.mark.full
def test_a_first_step_that_ruins_the_state_is_pointed_to(tmp_path, caplog):
    with pytest.raises(Diverged, match="cannot go back past step 1"):
        loop(tmp_path, stream([1], poison=float("nan")), on_spike={**POLICY, "limit": 2})
    for number in (1, 2):
        assert f"the batches of steps 2-4 (recovery {number} of at most 2)" in caplog.text
