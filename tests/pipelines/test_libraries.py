"""Hugging Face's streaming datasets and torchdata's loader, as people build them."""

import multiprocessing

import jax
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.pipelines import states
from tests.support.loops import make_state

pytestmark = pytest.mark.full


def train(directory, dataset, held_out=None, **options):
    """Returns the batches, as lists, and those of each evaluation."""
    seen, evaluated = [], []

    def evaluate(_):
        evaluated.append([as_lists(batch) for batch in run.batches(held_out)])
        return {"loss": 1.0}

    if held_out is not None:
        options |= {"evaluate": evaluate, "eval_every_steps": 2}
    with jr.Run(directory, make_state, dataset, **options) as run:
        for batch in run:
            seen.append(as_lists(batch))
            run.state = jax.tree.map(lambda x: x + 1, run.state)
    return (seen, evaluated) if evaluated else seen


def as_lists(batch):
    return jax.tree.map(lambda x: x.tolist(), batch)


@pytest.fixture
def streamed():
    import datasets

    table = datasets.Dataset.from_dict({"id": range(42), "pair": [[i, -i] for i in range(42)]})
    return lambda: table.to_iterable_dataset(num_shards=3)


@pytest.mark.parametrize(
    "finish",
    [
        lambda ds: ds.batch(4),
        lambda ds: ds.with_format("numpy").batch(4),
        lambda ds: ds.filter(lambda x: x["id"] % 5).batch(4),
        lambda ds: ds.map(lambda x: {"pair": np.array(x["pair"]), "in": {"a": x["id"]}}).batch(4),
    ],
    ids=["lists", "arrays", "filtered", "lists of arrays and dicts"],
)
def test_a_streaming_dataset_resumes(streamed, finish, tmp_path):
    dataset = finish(streamed())
    whole = train(tmp_path / "whole", dataset)
    assert [batch["id"] for batch in whole] == [np.asarray(x["id"]).tolist() for x in dataset]
    assert all(batch["pair"] == [[i, -i] for i in batch["id"]] for batch in whole)
    parts = [train(tmp_path / "run", finish(streamed()), steps=n) for n in (2, 5)]
    assert [*parts[0], *parts[1], *train(tmp_path / "run", dataset)] == whole
    assert train(tmp_path / "run", dataset) == []
    # The object that was given a saved state still starts a new run at its beginning.
    assert train(tmp_path / "new", dataset, steps=1) == whole[:1]


def test_its_shuffle_buffer_is_warned_of_and_then_caught(streamed, run_dir, caplog):
    def shuffled():
        return streamed().shuffle(seed=1, buffer_size=10).batch(4)

    train(run_dir, shuffled(), steps=6)
    assert "shuffle() leaves its buffer out of the state" in caplog.text
    with pytest.raises(jr.Refused, match=r"does not resume exactly.*shuffle buffer"):
        train(run_dir, shuffled())


def test_each_evaluation_reads_a_streaming_dataset_from_its_start(streamed, run_dir):
    held_out = streamed().take(8).batch(4)
    next(iter(held_out))
    _, (first, second) = train(run_dir, streamed().batch(4), held_out, steps=4)
    assert [batch["id"] for batch in first] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert second == first


@pytest.fixture
def loader():
    torch = pytest.importorskip("torch")
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make(size=42, **options):
        ids = torch.arange(size)
        data = torch.utils.data.TensorDataset(ids, ids.to(torch.bfloat16))
        generator = torch.Generator().manual_seed(1)
        return stateful.StatefulDataLoader(data, 4, shuffle=True, generator=generator, **options)

    return make


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*use of fork")
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
def test_a_stateful_loader_resumes(loader, options, tmp_path):
    expected = [as_lists(batch) for batch in loader(**options)]
    first, evaluated = train(tmp_path / "run", loader(**options), loader(9, **options), steps=4)
    assert first + train(tmp_path / "run", loader(**options)) == expected
    assert evaluated[0] == evaluated[1]
    assert train(tmp_path / "run", loader(**options)) == []
    assert multiprocessing.active_children() == []


def test_a_plain_loader_is_sent_to_torchdata(run_dir):
    torch = pytest.importorskip("torch")
    with pytest.raises(jr.Refused, match="StatefulDataLoader, which takes the same arguments"):
        train(run_dir, torch.utils.data.DataLoader(range(8), 4))


def test_tensors_in_a_state_come_back():
    torch = pytest.importorskip("torch")
    state = [torch.Generator().get_state(), torch.tensor(0.1, dtype=torch.bfloat16)]
    back = states.decode(states.as_json(states.encode(state)))
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(back, state, strict=True))


def test_a_loader_with_no_fixed_order_gets_a_warning(loader, run_dir, caplog):
    train(run_dir, loader(in_order=False), steps=1)
    assert "With in_order=False" in caplog.text
