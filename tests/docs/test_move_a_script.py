import orbax.checkpoint as ocp
import pytest

import jaxresume as jr
from tests.support.runs import assert_same_run, bits, history, on_disk, steps

PAGE = "docs/guides/move-a-script.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

OLD_STATE = """
import os
import orbax.checkpoint as ocp
from tests.support.runs import bits

old = ocp.StandardCheckpointer().restore(os.path.abspath("old_checkpoints/600/state"), make_state())
"""


def test_the_moved_script_resumes_exactly_after_a_kill(reader):
    reader.save("class Net", "model.py")
    reader.save("sys.argv[1]", "train.py")
    reader.run("$ python train.py runs/whole")
    reader.run("kill -9")
    reader.run("$ python train.py runs/killed")
    reader.run("jaxresume compare")
    assert_same_run(reader.folder / "runs/killed", reader.folder / "runs/whole")


def test_the_nnx_script_resumes_exactly_and_its_step_is_checked(reader):
    reader.save("class Net", "model.py")
    reader.python("def nnx_step", replace={"runs/nnx": "runs/whole"})
    reader.python("def nnx_step", replace={"steps=600": "steps=250"})
    assert "resuming from step 250" in reader.python("def nnx_step").err
    resumed, whole = reader.folder / "runs/nnx", reader.folder / "runs/whole"
    assert history(resumed) == history(whole) != []

    # Orbax cannot read this tree itself, as docs/reference/formats.md says. It reads the export.
    reader.start("jaxresume restore runs/nnx --out exported").ends(0)
    exported = ocp.StandardCheckpointer().restore(reader.folder / "exported")
    assert bits(exported) == bits(jr.restore(whole)) != {}
    with pytest.raises(TypeError, match="'str' and 'int'"):
        ocp.StandardCheckpointer().restore(resumed / "checkpoints/600/state")

    edited = reader.python("def nnx_step", replace={"steps=600": "steps=601", ".mean()": ".sum()"})
    assert "code has changed" in edited.err


def test_a_run_continues_from_the_stock_scripts_checkpoint(reader):
    reader.save("class Net", "model.py")
    reader.save("CheckpointManagerOptions", "train_orbax.py")
    reader.python("CheckpointManagerOptions", replace={"601": 401})
    assert "step 400" not in reader.run("$ python train_orbax.py")
    before = on_disk(reader.folder / "old_checkpoints")

    start = reader.text("sys.argv[1]").partition("with jr.Run")[0] + OLD_STATE
    same_as_a_bare_loop = """
        for number in range(600, 603):
            old, _ = step_fn(old, dataset[number])
        assert bits(run.state) == bits(old) and run.state.step == 603
    """
    moved = reader.python('"runs/moved"', start, same_as_a_bare_loop, {"steps=400": "steps=3"})
    reader.shows("starting from the weights", moved.err)
    assert steps(reader.folder / "runs/moved") == [3]

    only_the_weights = """
        with jr.Run("runs/weights", make_state, dataset, steps=1, init_from=old_weights) as run:
            assert bits(run.state.params) == bits(old.params)
            assert bits(run.state.opt_state) == bits(make_state().opt_state)
            for batch in run:
                run.state, _ = step_fn(run.state, batch)
    """
    reader.python("def old_weights", start, only_the_weights)
    assert on_disk(reader.folder / "old_checkpoints") == before
