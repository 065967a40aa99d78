import json

import pytest

from tests.support.runs import history, on_disk

pytestmark = [pytest.mark.process, pytest.mark.full]


def test_a_run_of_two_hosts_is_evaluated_on_one_machine(start, processes, loopback_only, run_dir):
    def evaluate(*arguments, code=0):
        return processes.jaxresume("eval", run_dir, *arguments, prefix=loopback_only).ends(code)

    start(2, "mesh.fsdp=2", devices=2).ends(0)
    before, wanted = on_disk(run_dir), history(run_dir)[-1]["eval"]
    result = json.loads(evaluate("--json").out)
    assert (result["metrics"], result["warnings"]) == (wanted, [])
    alone = json.loads(evaluate("--json", "mesh.data=-1").out)
    assert alone["metrics"] == pytest.approx(wanted, rel=1e-5)
    refused = evaluate("--data", "missing.npz", code=2).err
    assert "missing.npz" in refused
    assert "Traceback" not in refused
    assert on_disk(run_dir) == before
