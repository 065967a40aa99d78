"""Hugging Face's streaming datasets and torchdata's loader, as people build them."""

import itertools
import multiprocessing

import jax
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.pipelines import ends, kinds, states
from jaxresume.tools.drill.reading import digests
from jaxresume.tools.drill.trace import first_fault_in_reading
from tests.support.loops import make_state
from tests.support.pipelines import assert_resumes_at_every_step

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

    def make(size=42, seed=1, **options):
        ids = torch.arange(size)
        data = torch.utils.data.TensorDataset(ids, ids.to(torch.bfloat16))
        generator = torch.Generator().manual_seed(seed)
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


def test_a_stream_with_set_epoch_resumes_at_every_step_of_three_epochs(streamed):
    def one_epoch(epoch, batches=None):
        batches = batches or streamed().batch(8)
        batches.set_epoch(epoch)
        return batches

    expected = [batch for epoch in range(3) for batch in one_epoch(epoch)]
    assert expected[:6] != expected[6:12] or expected[:6] != expected[12:]
    assert_resumes_at_every_step(lambda: jr.Epochs(one_epoch, 3), expected)
    shared = streamed().batch(8)
    assert_resumes_at_every_step(lambda: jr.Epochs(lambda n: one_epoch(n, shared), 3), expected)


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*use of fork")
@pytest.mark.parametrize(("size", "workers"), [(12, 0), (10, 0), (10, 2)])
def test_a_loader_for_each_epoch_resumes_at_every_step_of_three_epochs(loader, size, workers):
    def one_epoch(epoch):
        return loader(size, seed=epoch, num_workers=workers)

    expected = [batch for epoch in range(3) for batch in one_epoch(epoch)]
    assert as_lists(expected[:3]) != as_lists(expected[3:6])
    assert_resumes_at_every_step(lambda: jr.Epochs(one_epoch, 3), expected)
    assert multiprocessing.active_children() == []


def test_epochs_refuses_a_loader_whose_order_is_not_the_epochs_own(loader):
    shared = loader()
    kind, data = type(shared), shared.dataset
    for make, message in [
        (lambda _: shared, "the same StatefulDataLoader each time"),
        (lambda _: kind(data, shuffle=True, generator=shared.generator), "manual_seed"),
        (lambda _: kind(data, shuffle=True), "manual_seed"),
    ]:
        with pytest.raises(jr.Refused, match=message):
            next(iter(jr.Epochs(make)))


class Forever:
    def __init__(self, loader):
        self.loader = loader
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __iter__(self):
        while True:
            yield from self.loader


def test_a_repeated_loader_is_warned_of_and_fails_the_drills_reading(loader, run_dir, caplog):
    train(run_dir, Forever(loader()), steps=1)
    assert "does not restore its generator fully" in caplog.text
    whole, resumed = (
        list(itertools.islice(digests(lambda: Forever(loader(80)), stops), 50))
        for stops in ([], [5])
    )
    assert first_fault_in_reading(whole, resumed, [5]).step == 21


def test_a_stream_that_is_endless_or_unbatched_is_recognised(streamed, tmp_path, caplog):
    assert ends.is_endless(streamed().repeat(None).batch(4))
    assert not ends.is_endless(streamed().repeat(None).take(9).batch(4))
    assert not kinds.was_never_batched(streamed().batch(4))
    train(tmp_path / "run", streamed(), steps=1)
    assert "Did you forget .batch(n)?" in caplog.text


def test_augmentation_that_is_seeded_by_epoch_and_index_resumes(loader):
    class Augmented:
        def __init__(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return np.random.default_rng([self.epoch, index]).normal(size=2)

    def one_epoch(epoch):
        return type(loader())(Augmented(epoch), 4)

    expected = [batch for epoch in range(3) for batch in one_epoch(epoch)]
    assert_resumes_at_every_step(lambda: jr.Epochs(one_epoch, 3), expected)
