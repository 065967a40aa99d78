import pytest

from tests.support.configs import write_blobs
from tests.support.runs import history

PAGE = "docs/reference/batches.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

IMPORTS = "import numpy as np\nimport jaxresume as jr"


def test_a_tuple_is_not_padded(reader):
    before = """
        import numpy as np
        import jaxresume as jr

        images, labels, state = np.ones((300, 4), "float32"), np.arange(300), {"sum": np.zeros(())}

        def train_step(state, x, y):
            print(len(x), len(y))
            return {"sum": state["sum"] + x.sum()}, 0.0
    """
    printed = reader.python("(images, labels)", before, replace={"1000": 3}).out
    assert printed.splitlines() == ["256 256", "44 44", "256 256"]


def test_collate_pads_to_a_power_of_two(reader):
    sentences = "sentences = [{'tokens': np.ones(1 + n % 11, int)} for n in range(64)]"
    after = "print(next(iter(stream))['tokens'].shape)"
    assert reader.python("def collate", f"{IMPORTS}\n{sentences}", after).out == "(64, 16)\n"


def test_a_ramp_in_a_config_needs_no_batch_size(reader):
    data = write_blobs(reader.folder / "train.npz", 1000)
    base = {"run_dir": "run", "task": {"name": "mlp", "hidden": [4]}, "train": {"steps": 3}}
    reader.configure("data/tokens", base, replace={"data/tokens": data, "1001": 2, "3001": 3})
    reader.start("jaxresume train config.yaml").ends(0)
    assert [row["examples"] for row in history(reader.folder / "run")] == [64, 192, 448]


def test_a_ramp_keeps_the_order_of_the_examples(reader):
    after = """
        ramped = [batch for _, batch in zip(range(3001), stream)]
        assert [len(ramped[step - 1]) for step in (1000, 1001, 3000, 3001)] == [64, 128, 128, 256]
        order = np.concatenate(ramped)
        assert (order == next(iter(jr.Stream(data, batch_size=len(order))))).all()
    """
    reader.python("jr.Stream(data", f"{IMPORTS}\ndata = np.arange(400_000)", after)
