import dataclasses
import json
import typing

import pytest
from ruamel.yaml import YAML

from jaxresume.run.directory.recoveries import Outcome
from jaxresume.run.recovery.policy import OnSpike
from tests.docs import markdown
from tests.docs.markdown import ROOT
from tests.support.runs import history
from tests.support.spikes import outcomes, task_config

PAGE = "docs/reference/spikes.md"

pytestmark = [pytest.mark.process, pytest.mark.full]


def test_the_values_that_are_shown_are_the_defaults(reader):
    shown = YAML(typ="safe").load(reader.text("skip_before: 20"))
    assert shown["train"]["on_spike"] == dataclasses.asdict(OnSpike())


def test_a_bad_record_is_left_out(reader, processes, run_dir):
    base = task_config(run_dir) | {"data": {"batch_size": 4, "shuffle": False}}
    printed = processes.train(reader.configure("skip_before: 20", base)).ends(0).err
    reader.shows("Going back", printed)
    assert outcomes(run_dir) == [(33, "skipped", [13, 53])]
    assert [row["step"] for row in history(run_dir)] == list(range(1, 60 - 41 + 1))

    status = json.loads(processes.jaxresume("status", run_dir, "--json").ends(0).out)
    (recovery,) = status["recoveries"]
    assert recovery["records"] == list(range(12 * 4, 53 * 4))
    assert {*recovery, *typing.get_args(Outcome)} <= set(markdown.code_spans(PAGE))


def test_a_loop_of_ones_own_recovers(reader):
    before = f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        import jaxresume as jr
        from tests.support import spikes
        state, train_step = spikes.make_state(), spikes.step
        stream = spikes.stream(poisoned=[40], batches=70)
    """
    reader.python("jr.Run(", before)
    assert outcomes(reader.folder / "runs/a") == [(40, "skipped", [20, 60])]
