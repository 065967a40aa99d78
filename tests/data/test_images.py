"""A folder of images, one subfolder a class."""

import contextlib
import sys
import unicodedata

import jax.numpy as jnp
import numpy as np
import PIL
import pytest
from PIL import Image

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import difference, fingerprint
from jaxresume.data.images import folder as folder_module
from jaxresume.tasks.find import BUILT_IN, load_task
from jaxresume.tools.records import records
from tests.support.configs import train_until
from tests.support.runs import assert_same_run


def pixels(seed, height=6, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def make_folder(root, classes=("cat", "dog", "emu"), each=4):
    for number, name in enumerate(classes):
        for image in range(each):
            save(root / name / f"{image}.png", pixels(number * each + image))
    return root


def epoch(source, **options):
    options = {"batch_size": 4, "epochs": 1, "shuffle": False, **options}
    with contextlib.closing(iter(jr.Stream(source, **options))) as batches:
        every = list(batches)
    return {key: np.concatenate([batch[key] for batch in every]) for key in ("x", "y")}


def task_for(tmp_path, *overrides, **data):
    data = {"train": tmp_path / "train", "batch_size": 4, **data}
    config = {"run_dir": "run", "task": {"name": "mlp"}, "data": data, "train": {"steps": 1}}
    return load_task(load(config, overrides), BUILT_IN["mlp"])


@pytest.mark.parametrize("format", ["auto", "images"])
@pytest.mark.parametrize("name", ["", "/", "/*/*.png", "/**/*", "/../da*/*/*"])
def test_records_are_the_pixels_and_the_class(tmp_path, caplog, format, name):
    found = epoch(f"{make_folder(tmp_path / 'data')}{name}", format=format)
    np.testing.assert_array_equal(found["x"], np.array([*map(pixels, range(12))]), strict=True)
    np.testing.assert_array_equal(found["y"], np.arange(12, dtype="int32") // 4, strict=True)
    assert caplog.messages == []


def test_every_kind_of_pixel_becomes_rgb(tmp_path, recwarn):
    rgb = np.full((6, 8, 3), (200, 100, 50), "uint8")
    grey = np.arange(48, dtype="uint8").reshape(6, 8) * 5
    palette = Image.fromarray(rgb).quantize(2)
    deep = Image.fromarray(grey.astype("uint16") * 257)
    as_rgb = np.dstack([grey] * 3)
    kinds = {
        "grey.png": (grey, as_rgb, {}),
        "grey and alpha.png": (np.dstack([grey, grey]), as_rgb, {}),
        "one bit.png": (grey > 99, (as_rgb > 99) * 255, {}),
        "palette.png": (palette, rgb, {"transparency": b"\x80"}),
        "palette.gif": (palette, rgb, {}),
        "rgba.png": (np.dstack([rgb, grey]), rgb, {}),
        "cmyk.tif": (Image.fromarray(rgb).convert("CMYK"), rgb, {}),
        "cmyk.JPG": (Image.fromarray(rgb).convert("CMYK"), rgb, {"quality": 100}),
        **{f"16 bits.{ending}": (deep, as_rgb, {}) for ending in ("png", "tiff", "pgm")},
        "really a png.jpeg": (rgb, rgb, {"format": "PNG"}),
        "plain.bmp": (rgb, rgb, {}),
        "plain.webp": (rgb, rgb, {"lossless": True}),
    }
    for name, (image, _, options) in kinds.items():
        save(tmp_path / "a" / name, image, **options)
    source = open_source(tmp_path)
    assert len(source) == len(kinds)
    for name, record in zip(sorted(kinds), source, strict=True):
        assert record["x"].dtype == np.uint8
        np.testing.assert_allclose(record["x"], kinds[name][1].astype(int), atol=1, err_msg=name)
    assert [str(warning.message) for warning in recwarn] == []


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_upright(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "a/photo.jpg", pixels(0), exif=exif)
    with Image.open(path) as stored:
        np.testing.assert_array_equal(open_source(tmp_path)[0]["x"], np.rot90(stored, turns))


def test_stray_and_hidden_files_change_nothing(tmp_path, caplog):
    before = fingerprint(open_source(make_folder(tmp_path)))
    for name in ("cat/.DS_Store", "cat/._0.png", "__MACOSX/cat/._0.png", "dog/Thumbs.db", "README"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    save(tmp_path / "cat/.ipynb_checkpoints/0.png", pixels(0))
    (tmp_path / "ant").mkdir()  # A copy in a bucket would not have an empty folder.
    assert fingerprint(open_source(tmp_path)) == before
    assert caplog.messages == []
    (tmp_path / "cat/boxes.txt").write_text("1 2 3 4")
    save(tmp_path / "overview.png", pixels(0))
    assert fingerprint(open_source(tmp_path)) == before
    [warning] = caplog.messages
    assert "boxes.txt and 1 more" in warning


def test_classes_are_numbered_alike_on_every_machine(tmp_path):
    names = ["10", "2", "Zebu", "ez", "f", "f-a", "é"]
    linux = jr.ImageFolder(make_folder(tmp_path / "linux", names, 1))
    on_a_mac = [unicodedata.normalize("NFD", name) for name in names]
    mac = jr.ImageFolder(make_folder(tmp_path / "mac", on_a_mac, 1))
    assert list(linux.classes) == list(mac.classes) == names
    assert linux.labels.tolist() == list(range(7))
    assert fingerprint(linux) == fingerprint(mac)


def test_evaluation_and_mixed_folders_share_the_class_numbers(tmp_path):
    make_folder(tmp_path / "train")
    make_folder(tmp_path / "val", ["emu"], 2)
    make_folder(tmp_path / "more", ["ant", "dog"], 1)
    assert epoch(task_for(tmp_path, eval=tmp_path / "val").eval)["y"][:2].tolist() == [2, 2]
    mixed = {name: {"path": tmp_path / name} for name in ("train", "more")}
    task = task_for(tmp_path, train=mixed, eval=tmp_path / "val")
    assert [record["y"] for record in task.train.members["more"]] == [0, 2]
    assert task.eval[0]["y"] == 3
    with pytest.raises(jr.Refused, match=r"more has the class 'ant', which is not among .*train"):
        task_for(tmp_path, eval=tmp_path / "more")
    with pytest.raises(jr.Refused, match=r"holds 2, outside 0\.\.1"):
        task_for(tmp_path, "task.classes=2")
    assert jr.ImageFolder(tmp_path / "more", classes=["dog", "cat", "ant"]).labels.tolist() == [
        2,
        0,
    ]


def test_a_loop_of_ones_own_evaluates_with_the_training_numbers(tmp_path, run_dir):
    train = jr.Stream(make_folder(tmp_path / "train"), batch_size=4)
    held_out = jr.Stream(make_folder(tmp_path / "val", ["emu"]), batch_size=4, epochs=1)
    with jr.Run(run_dir, {"a": jnp.zeros(1)}, train, steps=1) as run:
        for _ in run:
            run.state = {"a": run.state["a"] + 1}
            assert [batch["y"].tolist() for batch in run.batches(held_out)] == [[2] * 4]


def test_unequal_sizes_need_an_image_size_or_a_transform(tmp_path):
    make_folder(tmp_path / "train")
    wide = np.zeros((12, 48, 3), "uint8")
    wide[:, 12:36] = 77
    save(tmp_path / "train/dog/0.png", wide)
    with pytest.raises(jr.Refused, match=r"dog/0\.png .* \[12, 48\].* data\.image_size"):
        task_for(tmp_path)
    scaled = epoch(task_for(tmp_path, image_size=[6, 8]).train)["x"]
    assert (scaled[4] == 77).all()
    np.testing.assert_array_equal(scaled[0], pixels(0))
    assert epoch(task_for(tmp_path, image_size=5).train)["x"].shape == (12, 5, 5, 3)
    for size in ("64x48", "0", "[64]", "true"):
        with pytest.raises(jr.Refused, match=r"image_size must be a side"):
            task_for(tmp_path, f"data.image_size={size}")
    cropped = epoch(tmp_path / "train", transform=lambda one, _: {**one, "x": one["x"][:2, :2]})
    assert cropped["x"].shape == (12, 2, 2, 3)


@pytest.mark.parametrize("keep", [0, 5, 90])
def test_a_corrupt_image_is_named_and_a_blank_one_can_stand_in(tmp_path, caplog, keep):
    bad = make_folder(tmp_path) / "cat/0.png"
    bad.write_bytes(bad.read_bytes()[:keep])
    with pytest.raises(jr.Refused, match=r"Cannot decode the image \S*cat/0\.png.*bad_images"):
        epoch(tmp_path, readers=2)
    lenient = jr.ImageFolder(tmp_path, bad_images="blank")
    assert [image.any() for image in epoch(lenient)["x"]] == [False] + [True] * 11
    assert str(bad) in caplog.text
    assert fingerprint(lenient) == fingerprint(open_source(tmp_path))


def test_folders_that_are_not_one_subfolder_a_class(tmp_path):
    make_folder(tmp_path / "pets/train", each=1)
    make_folder(tmp_path / "pets/val", each=1)
    save(tmp_path / "depth/a/0.tif", np.ones((4, 4), "float32"))
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.txt").write_text("text")
    for name, message in {
        "pets": "train, val, which .* not classes",
        "pets/train/cat": "in no subfolder",
        "text": "holds no images",
        "depth": "floats",
    }.items():
        with pytest.raises(jr.Refused, match=message):
            epoch(tmp_path / name, format="images")
    for option in ({"size": 0}, {"size": [1, 2, 3]}, {"classes": "cat"}, {"bad_images": "skip"}):
        with pytest.raises(jr.Refused, match=next(iter(option))):
            jr.ImageFolder(tmp_path / "pets/train", **option)


def test_text_is_not_taken_for_images_by_its_names(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.png").write_text("text " * 99)
    assert "tokens" in open_source(tmp_path)[0]


def test_a_changed_image_is_noticed_during_a_run_and_at_a_resume(tmp_path):
    for number in range(100):
        save(tmp_path / f"{number % 2}/{number:02d}.bmp", pixels(number))
    source = open_source(tmp_path)
    before = fingerprint(source)
    save(tmp_path / "0/04.bmp", pixels(999))
    with pytest.raises(jr.Refused, match=r"04\.bmp has changed"):
        epoch(source)
    assert "other content" in difference(before, fingerprint(open_source(tmp_path)))
    save(tmp_path / "0/04.bmp", pixels(4))
    assert fingerprint(open_source(tmp_path)) == before
    (tmp_path / "0/98.bmp").rename(tmp_path / "1/00.bmp")
    assert "other values in y" in difference(before, fingerprint(open_source(tmp_path)))


def test_another_pillow_is_announced_and_loses_no_run(tmp_path, run_dir, monkeypatch, caplog):
    def train(steps):
        stream = jr.Stream(tmp_path / "data", batch_size=4)
        with jr.Run(run_dir, {"a": jnp.zeros(1)}, stream, steps=steps) as run:
            for _ in run:
                run.state = {"a": run.state["a"] + 1}
        return run.step

    make_folder(tmp_path / "data")
    train(1)
    assert f'"pillow": "{PIL.__version__}"' in (run_dir / "attempts/1/attempt.json").read_text()
    decode = folder_module.decode
    monkeypatch.setattr(folder_module, "decode", lambda *given: decode(*given) ^ 1)
    with pytest.raises(jr.Refused, match="not the one that this run had read"):
        train(2)
    monkeypatch.setattr(PIL, "__version__", "99.0")
    assert train(2) == 2
    assert "pillow" in caplog.text
    assert "99.0" in caplog.text


def test_without_pillow_the_extra_is_named(tmp_path, monkeypatch):
    make_folder(tmp_path, each=1)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(jr.Refused, match=r"\[images\]"):
        open_source(tmp_path)


def test_image_options_on_other_data_get_a_warning(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x=np.ones((4, 2)), y=np.arange(4))
    task_for(tmp_path, train=tmp_path / "a.npz", image_size=4)
    assert caplog.messages == [
        "data.image_size has no effect: this data is not a folder of images."
    ]


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.process)])
def test_readers_change_no_batch(tmp_path, processes):
    def transform(record, generator):
        return {**record, "x": record["x"] + generator.integers(9, dtype="uint8")}

    options = {"shuffle": True, "transform": transform}
    expected = epoch(make_folder(tmp_path), **options)
    found = epoch(tmp_path, readers=2, reader_processes=processes, **options)
    np.testing.assert_equal(found, expected)


@pytest.mark.full
def test_resnet_trains_on_a_folder_and_gets_past_a_corrupt_image(tmp_path, run_dir):
    make_folder(tmp_path / "train", each=50)
    make_folder(tmp_path / "val", ["dog"])
    (tmp_path / "train/dog/3.png").write_bytes(b"")
    save(tmp_path / "train/emu/0.jpg", pixels(0, 40, 30))
    data = {"train": f"{tmp_path}/train", "eval": f"{tmp_path}/val", "image_size": 8}
    config = {
        "run_dir": str(run_dir),
        "task": {"name": "resnet", "widths": [4, 4]},
        "data": {**data, "batch_size": 16, "shuffle": False, "readers": 2},
        "train": {"epochs": 1},
        "checkpoint": {"every_steps": 1},
    }
    with pytest.raises(jr.Refused, match=r"dog/3\.png: it is empty"):
        jr.train(config)
    train_until(7, config, "data.bad_images=blank")
    jr.train(config, ["data.bad_images=blank", "data.readers=1"])
    jr.train(config, ["data.bad_images=blank", f"run_dir={tmp_path}/baseline"])
    assert_same_run(run_dir, tmp_path / "baseline")
    assert records(run_dir, 1).rows[0]["file"] == f"{tmp_path}/train/cat/0.png"
    with pytest.raises(jr.Refused, match="training data has changed"):
        jr.train(config, ["data.image_size=6"])
