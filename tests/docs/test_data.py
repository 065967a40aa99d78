import numpy as np
import pytest

from jaxresume.tools.records import records
from tests.support.configs import write_blobs
from tests.support.runs import history
from tests.support.token_files import write_llmc

PAGE = "docs/reference/data.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

IMPORTS = "import numpy as np\nimport jaxresume as jr"
ONE_STEP = {"run_dir": "run", "train": {"steps": 1}}
TINY_GPT = {
    **ONE_STEP,
    "task": {"name": "gpt", "layers": 1, "heads": 1, "width": 8},
    "data": {"batch_size": 10, "sequence_length": 8},
}


def train(reader, **options):
    """Train config.yaml, and return what that printed."""
    return reader.start("jaxresume train config.yaml", **options).ends(0).err


def test_arrays(reader):
    write_blobs(reader.folder / "train.npz", 200)
    write_blobs(reader.folder / "test.npz", 20, seed=1)
    reader.configure("train.npz", {**ONE_STEP, "task": {"name": "mlp", "hidden": [4]}})
    assert "200 records" in train(reader)
    assert "accuracy" in history(reader.folder / "run")[0]["eval"]


def test_a_window_may_span_two_shards(reader):
    (reader.folder / "fineweb10B").mkdir()
    for name in ("train_0", "train_1", "val_0"):
        write_llmc(reader.folder / f"fineweb10B/fineweb_{name}.bin", np.arange(21) + 50_000)
    reader.configure("fineweb10B", TINY_GPT, replace={"1024": 8, "512": 2})
    assert "5 records" in train(reader)
    assert "loss" in history(reader.folder / "run")[0]["eval"]


def test_images_of_any_size(reader):
    from PIL import Image

    for number, name in enumerate(("train/cat", "train/dog", "val/dog")):
        (reader.folder / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (9 + number, 12)).save(reader.folder / "pets" / name / "1.jpg")
    base = {**ONE_STEP, "task": {"widths": [4, 4]}}
    reader.configure("pets/train", base, replace={"64": 8, "128": 2})
    assert "pets/train has 2 images in 2 classes: cat, dog" in train(reader)


def test_each_block_of_a_mixture_has_exactly_its_proportions(reader):
    for name in ("web", "code"):
        (reader.folder / "tokens" / name).mkdir(parents=True)
        (reader.folder / "tokens" / name / "text.txt").write_text(name[0] * 100)
    reader.configure("weight: 0.7", TINY_GPT, replace={"10000": 1})
    train(reader)
    drawn = [row["source"] for row in records(reader.folder / "run", 1).rows]
    assert sorted(drawn) == ["code"] * 3 + ["web"] * 7

    count = """
        for _, batch in zip(range(5), stream):
            print((batch["tokens"][:, 0] == ord("w")).sum())
    """
    printed = reader.python("jr.Mixture", IMPORTS, count, {"=10": "=10, sequence_length=8"}).out
    assert printed.split() == ["7"] * 5


def test_a_transform_draws_anew_in_each_epoch_and_alike_in_each_pass(reader):
    draws = """
        def two_epochs():
            return [sorted(batch["x"].ravel()) for _, batch in zip(range(2), stream)]

        first, second = two_epochs()
        assert first != second and two_epochs() == [first, second]
    """
    reader.python("def add_noise", f"{IMPORTS}\nx, y = np.zeros((64, 2)), np.arange(64)", draws)


def test_a_run_says_how_it_reads_a_bucket(reader, bucket):
    text = b"Some words to learn. " * 100
    for key in ("fineweb/00000.bin", "fineweb/00001.bin"):
        bucket.put(key, text)
    bucket.put("valid.bin", text)
    options = {"bucket": bucket, "env": {"XDG_CACHE_HOME": str(reader.folder / ".cache")}}
    reader.configure("# or s3://", TINY_GPT, replace={"20GB": "1kB"}, bucket=bucket)
    printed = train(reader, **options)
    # A run would copy so small a file while it checks the tokens, and not in the background.
    (reader.folder / "read.py").write_text(
        f"{IMPORTS}\nimport logging\nlogging.basicConfig(level='INFO', force=True)\n"
        f"next(iter(jr.Stream('{bucket.url}/valid.bin', batch_size=1)))"
    )
    printed += reader.start("python read.py", **options).ends(0).err
    here = {"gs://my-bucket": bucket.url, "/home/me": reader.folder}
    reader.shows("in the background", printed, here)
