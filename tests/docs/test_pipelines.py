import importlib.util
import textwrap

import pytest

from tests.support.configs import write_config
from tests.support.runs import history

PAGE = "docs/reference/pipelines.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

RESUMES = """
from tests.support.pipelines import assert_resumes_at_every_step

batches = list(dataset)
assert len(batches) == 4
assert_resumes_at_every_step(lambda: dataset, batches)
"""


def test_a_grain_pipeline_runs_to_its_end(reader):
    before = """
        import grain
        import jax.numpy as jnp
        import jaxresume as jr

        source, state = grain.MapDataset.range(200), {"sum": jnp.zeros(())}
        is_long_enough = lambda length: length >= 100
        train_step = lambda state, batch: ({"sum": state["sum"] + batch.sum()}, batch.mean())
    """
    printed = reader.python("is_long_enough", before, "print(run.state['sum'])").out
    assert float(printed) == sum(range(100, 200))
    assert len(history(reader.folder / "runs/a")) == 2


@pytest.mark.skipif(not importlib.util.find_spec("torchdata"), reason="torchdata is not installed")
def test_epochs_of_torchdata(reader):
    before = """
        import torch
        from torchdata.stateful_dataloader import StatefulDataLoader
        import jaxresume as jr

        data = list(range(100))
    """
    reader.python("def loader", before, RESUMES, {"epochs=10": "epochs=2"})


def test_epochs_of_hugging_face(reader):
    before = """
        import datasets
        import jaxresume as jr

        stream = datasets.Dataset.from_dict({"id": range(100)}).to_iterable_dataset(num_shards=4)
    """
    reader.python("def streamed", before, RESUMES, {"epochs=10": "epochs=2"})


def test_an_augmentation_depends_on_the_epoch_and_the_index_alone(reader):
    before = "import numpy as np\naugment = lambda image, rng: image + rng.random()"
    after = """
        first, again, second = (list(Augmented([0, 0, 0], epoch)) for epoch in (0, 0, 1))
        assert first == again and len({*first, *second}) == 6
    """
    reader.python("class Augmented", before, after)


def test_a_task_trains_and_evaluates_on_pipelines(reader):
    before = """
        import grain
        import numpy as np
        from flax import nnx
        import jaxresume as jr

        Net = lambda rngs: nnx.Linear(2, 1, rngs=rngs)
        loss = lambda model, batch, rngs: jr.Loss(model(batch)[:, 0] ** 2)
        rows = grain.MapDataset.source(np.ones((12, 2), "float32"))
        train_batches, eval_batches = rows.batch(4), rows[:4].batch(4)
    """
    (reader.folder / "task.py").write_text(textwrap.dedent(before) + reader.text("def make_task"))
    config = {"run_dir": "run", "task": {"name": "task.py:make_task"}, "data": {"batch_size": 4}}
    write_config(reader.folder, {**config, "train": {"epochs": 1}})
    assert "a pipeline, to its end" in reader.start("jaxresume train config.yaml").ends(0).err
    assert ["eval" in row for row in history(reader.folder / "run")] == [False, False, True]
