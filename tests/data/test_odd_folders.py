"""Folders that hold more than the data, or something other than they seem to."""

import logging
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume import job
from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.sources import TextWindows
from tests.data.test_images import make_folder, pixels, save
from tests.support.token_files import write_llmc, write_megatron

TOKENS = np.arange(90, dtype="uint16")
GPT = {"name": "gpt", "layers": 1, "heads": 1, "width": 8, "vocab_size": 300}


def prepare(folder, *overrides, task=GPT, **data):
    data = {"train": str(folder), "batch_size": 4, "sequence_length": 8, **data}
    config = {"run_dir": f"{folder}-run", "task": task, "data": data, "train": {"steps": 1}}
    return job.prepare(config, overrides)


def first_batch(source, **options):
    return next(iter(jr.Stream(source, batch_size=2, prefetch=0, **options)))


@pytest.mark.parametrize("shape", [(90,), (10, 9)])
@pytest.mark.parametrize(
    "names", ["input_ids attention_mask", "input_ids extra", "ids_0 mask_0", "x_train y_train"]
)
def test_files_named_like_columns_stay_columns(tmp_path, names, shape):
    for name in names.split():
        np.save(tmp_path / name, TOKENS.reshape(shape))
    assert open_source(tmp_path, 8)[0].keys() == set(names.split())
    with pytest.raises(jr.Refused, match=r"read as columns.*\{tokens: "):
        prepare(tmp_path)


@pytest.mark.parametrize("names", ["tokens offsets", "wiki doc_lens", "a/ids a/mask b/ids b/mask"])
def test_those_that_cannot_be_columns_are_refused(tmp_path, names):
    for number, name in enumerate(names.split()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, TOKENS[number:])
    with pytest.raises(jr.Refused, match=r"hold different things.*Name only the tokens"):
        open_source(tmp_path, 8)


@pytest.mark.parametrize(
    "names", ["a b", "books wiki", "a_len8 b_len8", "input_ids input_ids_1", "legends silent"]
)
def test_shards_with_names_of_their_own_are_one_corpus(tmp_path, names):
    for name, part in zip(names.split(), np.split(TOKENS, 2), strict=True):
        np.save(tmp_path / name, part)
    assert open_source(tmp_path, 89)[0]["tokens"].tolist() == TOKENS.tolist()


@pytest.mark.parametrize("kind", ["llmc", "megatron", "npy", "bare"])
def test_leftovers_are_no_shards(tmp_path, caplog, kind):
    shard = tmp_path / ("a.npy" if kind == "npy" else "a.bin")
    {
        "llmc": lambda: write_llmc(shard, TOKENS),
        "megatron": lambda: write_megatron(tmp_path / "a", [TOKENS]),
        "npy": lambda: np.save(shard, TOKENS),
        "bare": lambda: TOKENS.tofile(shard),
    }[kind]()
    format = "uint16" if kind == "bare" else "auto"
    before = fingerprint(open_source(tmp_path, 8, format=format))
    for ending in (".tmp", ".part", ".crdownload", ".bak", "~", ".tmp.npy"):
        shutil.copy(shard, f"{shard}{ending}")
    (tmp_path / "#recycle").mkdir()
    shutil.copy(shard, tmp_path / "#recycle")
    assert fingerprint(open_source(tmp_path, 8, format=format)) == before
    first_batch(tmp_path, sequence_length=8, format=format)
    assert "left out" in caplog.text
    assert "and 6 more" in caplog.text


def test_a_leftover_that_is_named_is_read(tmp_path):
    assert len(open_source(write_llmc(tmp_path / "a.bin.bak", TOKENS), 8)) == 11


def test_text_keeps_its_leftovers_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("new ")
    (tmp_path / "a.txt~").write_text("old")
    assert first_batch(tmp_path, sequence_length=6)["tokens"][0].tobytes() == b"new old"
    assert "the text includes" in caplog.text


def test_a_run_that_began_on_bytes_keeps_its_leftovers(tmp_path):
    shards = [write_llmc(tmp_path / name, TOKENS) for name in ("a.bin", "a.bin.tmp")]
    content = np.frombuffer(b"".join(shard.read_bytes() for shard in shards), "uint8")
    recorded = fingerprint(TextWindows(content, 8, "both"))
    assert fingerprint(open_source(tmp_path, 8, recorded=recorded)) == recorded


@pytest.mark.parametrize(("name", "warns"), [("s_{}", True), ("s_{:02}", False)])
def test_numbers_out_of_order_get_a_warning(tmp_path, caplog, name, warns):
    for number in (2, 10):
        np.save(tmp_path / name.format(number), np.full(9, number))
    batch = first_batch(tmp_path, sequence_length=8, shuffle=False)
    assert batch["tokens"][0, 0] == (10 if warns else 2)
    assert ("s_10.npy comes before" in caplog.text) == warns


def test_evaluation_files_in_the_training_data_get_a_warning(tmp_path, caplog):
    (data := tmp_path / "data").mkdir()
    for name in ("train", "val"):
        write_llmc(data / f"{name}.bin", TOKENS)
    (link := tmp_path / "held-out.bin").symlink_to(data / "val.bin")
    prepare(data, train=f"{data}/train*", eval=str(link))
    assert "training data includes" not in caplog.text
    for train in (str(data), {"web": {"path": str(data)}}):
        caplog.clear()
        prepare(data, train=train, eval=str(link))
        assert f"training data includes {link}" in caplog.text


def test_a_prompt_needs_a_tokenizer(tmp_path):
    with pytest.raises(jr.Refused, match="the data has no tokenizer"):
        prepare(write_llmc(tmp_path / "a.bin", TOKENS), "eval.prompt=hello")


def test_a_list_of_paths_is_pointed_to_a_glob(tmp_path):
    paths = ["a.bin", "b.bin"]
    for attempt in (
        lambda: first_batch(paths),
        lambda: first_batch([*map(Path, paths)]),
        lambda: first_batch("a_{0..3}.bin"),
        lambda: prepare(tmp_path, train=paths),
        lambda: prepare(tmp_path, eval=paths),
        lambda: prepare(tmp_path, "data.train=[a.bin,b.bin]"),
    ):
        with pytest.raises(jr.Refused, match="a glob"):
            attempt()


@pytest.mark.parametrize(
    "folders", ["train/cat train/dog test", "train test1", "Train/cat val/cat unlabeled"]
)
def test_sets_of_images_are_no_classes(tmp_path, folders):
    with pytest.raises(jr.Refused, match=r"not classes.* such as [Tt]rain"):
        open_source(make_folder(tmp_path, folders.split(), 1))


def test_a_train_may_be_a_class(tmp_path, caplog):
    names = ("bus", "test_tube", "train")
    assert jr.ImageFolder(make_folder(tmp_path / "a", names, 1)).classes == names
    assert "read as a class" not in caplog.text
    jr.ImageFolder(make_folder(tmp_path / "b", ["train/cat", "unlabeled"], 1))
    assert "read as a class, also train" in caplog.text


def test_the_folders_of_a_system_hold_no_images(tmp_path):
    data = make_folder(tmp_path / "#snapshot", each=1)
    before = fingerprint(open_source(data))
    for folder in ("@eaDir/cat", "cat/@eaDir/0.png", "__MACOSX/cat", "$RECYCLE.BIN"):
        save(data / folder / "thumbnail.png", pixels(0))
        for number in range(3):
            (data / folder / f"{number}@SynoEAStream").write_text("attributes")
    assert fingerprint(open_source(data)) == before


@pytest.mark.parametrize(
    ("names", "found"),
    [(["cat", "dog"], "4 images in 2 classes: cat, dog"), (["images"], "2 images in 1 class: im")],
)
def test_a_run_says_which_classes_it_found(tmp_path, run_dir, caplog, names, found):
    caplog.set_level(logging.INFO, "jaxresume")
    stream = jr.Stream(make_folder(tmp_path / "data", names, 2), batch_size=4)
    with jr.Run(run_dir, {"a": jnp.int32(0)}, stream, steps=1) as run:
        for _ in run:
            run.state = {"a": run.state["a"] + 1}
    assert found in caplog.text
    assert ("every y is 0" in caplog.text) == (len(names) == 1)


def test_images_among_label_files_are_pointed_to_the_format(tmp_path, caplog):
    for image in list(make_folder(tmp_path, each=1).glob("*/*")):
        for ending in (".txt", ".xml"):
            image.with_suffix(ending).write_text("a label")
    with pytest.raises(jr.Refused, match=r"has only tokens.*data\.format: images"):
        prepare(tmp_path, task={"name": "mlp"})
    first_batch(tmp_path)
    assert "data.format: images" in caplog.text
    assert len(prepare(tmp_path, task={"name": "mlp"}, format="images").task.train) == 3
