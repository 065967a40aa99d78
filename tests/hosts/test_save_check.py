"""Host 0 checks every host's part of a save, and its verdict ends them all."""

import pytest

from tests.support.runs import ending, steps

pytestmark = pytest.mark.process


def test_a_chunk_that_another_host_wrote_is_missed(job, processes, loopback_only, run_dir):
    both = [
        processes.python(
            *("-m", "tests.support.spoiled_saves", fault, "train", job.config),
            *(f"run_dir={run_dir}", "--coordinator=127.0.0.1:19999", "--num-processes=2"),
            f"--process-id={number}",
            prefix=loopback_only,
        )
        for number, fault in enumerate(["lose_a_chunk", "none"])
    ]
    for host in both:
        assert "Could not save step 5" in host.ends(1).err
        assert "lacks its chunk" in host.err
        assert "Traceback" not in host.err
    assert steps(run_dir) == []
    assert ending(run_dir, 1)["outcome"] == "failed"
