"""What is said of data that is named wrongly, and of options that have no effect."""

import os

import grain
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.data.files import open_source
from jaxresume.data.formats import require_known_format
from jaxresume.tasks.find import BUILT_IN, load_task
from tests.data.test_changes import make
from tests.support.configs import mlp_config

DATA = {"x": np.arange(8)}
RECORDS = "array records"
MIXTURE = jr.Mixture({"a": DATA, "b": DATA}, {"a": 1, "b": 1})


@pytest.mark.parametrize("name", ["a.txt", "a.npz", "folder", "*.txt", "longer.npy"])
def test_a_mapping_of_several_sets_is_told_from_one_of_columns(tmp_path, name):
    (tmp_path / "folder").mkdir()
    for text in ("a.txt", "folder/a.txt"):
        (tmp_path / text).write_text("text " * 99)
    np.savez(tmp_path / "a.npz", **DATA)
    np.save(tmp_path / "web.npy", np.arange(500))
    np.save(tmp_path / "longer.npy", np.arange(600))
    with pytest.raises(jr.Refused, match=r"columns of one set.* under eval\.sets"):
        open_source({"web": tmp_path / "web.npy", "code": tmp_path / name})


@pytest.mark.parametrize("sets", ["{eval: [a, b]}", "{eval: {web: {path: a}}}"])
def test_several_evaluation_sets_in_other_forms(tmp_path, sets):
    with pytest.raises(jr.Refused, match=r"data\.eval must be one set"):
        load(mlp_config(tmp_path), [f"data={sets}", "data.batch_size=1"])


def test_a_npy_file_without_a_header_is_read_once_its_format_is_given(tmp_path):
    np.arange(300, 600, dtype=np.uint16).tofile(path := tmp_path / "part-0.npy")
    for source in (path, tmp_path, {"tokens": path}):
        with pytest.raises(jr.Refused, match=r"no NumPy header.*data\.format"):
            open_source(source)
    for source in (path, tmp_path):
        assert open_source(source, 2, format="uint16")[1]["tokens"].tolist() == [302, 303, 304]


def test_a_npy_file_that_was_cut_short_says_so(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(99))
    os.truncate(tmp_path / "x.npy", 500)
    with pytest.raises(jr.Refused, match="cut short"):
        open_source(tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("source", "option"),
    [
        (MIXTURE, {"tail": "drop"}),
        (DATA, {"sequence_length": 4}),
        (DATA, {"packing": "documents"}),
        (DATA, {"format": "uint16"}),
        (DATA, {"readers": 2}),
        (MIXTURE, {"reader_processes": True}),
    ],
)
def test_an_option_that_has_no_effect_gets_a_warning(caplog, source, option):
    jr.Stream(source, batch_size=2)
    assert caplog.messages == []
    jr.Stream(source, batch_size=2, **option)
    [warning] = caplog.messages
    assert warning.startswith(f"{next(iter(option))} has no effect")


def test_options_that_have_an_effect_get_none(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("text " * 99)
    jr.Stream(tmp_path, batch_size=2, sequence_length=4, format="bytes")
    jr.Stream(DATA, batch_size=2, readers=2, transform=lambda record, _: record)
    jr.Stream(MIXTURE, batch_size=2, tail="carry")
    assert caplog.messages == []


def test_a_mixture_refuses_a_misspelt_tail_and_warns_of_a_needless_format(caplog):
    with pytest.raises(jr.Refused, match="Did you mean drop"):
        jr.Stream(MIXTURE, batch_size=2, tail="dorp")
    jr.Stream(jr.Mixture({"a": DATA}, {"a": 1}, {"a": "uint16"}), batch_size=2)
    assert "format of the source a has no effect" in caplog.text


def test_a_config_names_its_own_keys_and_gives_each_source_its_format(tmp_path, caplog):
    load_task(load(mlp_config(tmp_path), ["data.format=uint16"]), BUILT_IN["mlp"])
    assert [message.split(":")[0] for message in caplog.messages] == ["data.format has no effect"]
    for dtype in ("uint16", "uint32"):
        np.arange(300, 600, dtype=dtype).tofile(tmp_path / f"{dtype}.bin")
    train = {
        "a": {"path": tmp_path / "uint16.bin"},
        "b": {"path": tmp_path / "uint32.bin", "format": "uint32"},
    }
    data = {"train": train, "batch_size": 2, "format": "uint16"}
    config = {"run_dir": "run", "data": data, "train": {"steps": 1}}
    task = load_task(load({**config, "task": {"name": "gpt", "vocab_size": 600}}), BUILT_IN["gpt"])
    assert [source[1]["tokens"][0] for source in task.train.members.values()] == [428, 428]


def test_a_random_map_that_repeats_its_draws_points_to_transform(caplog):
    def draw(record, generator):
        return {"x": generator.random()}

    dataset = grain.MapDataset.range(4).seed(0).random_map(draw).map(dict)
    jr.Stream(dataset, batch_size=4, epochs=1)
    jr.Stream(grain.MapDataset.range(4).map(str), batch_size=4)
    assert caplog.messages == []
    first, second = jr.Stream(dataset, batch_size=4, epochs=2, shuffle=False)
    assert first["x"].tolist() == second["x"].tolist() == [record["x"] for record in dataset]
    jr.Stream(jr.Mixture({"a": dataset}, {"a": 1}), batch_size=4)
    assert ["transform=" in message for message in caplog.messages] == [True, True]
    with pytest.raises(jr.Refused, match="transform="):
        jr.Stream(dataset.repeat(), batch_size=4)


@pytest.mark.parametrize("kind", ["npy", "text", "windows", RECORDS, "dataset"])
def test_odd_characters_in_a_path_and_in_the_working_directory(tmp_path, monkeypatch, kind):
    (plain := tmp_path / "plain").mkdir()
    data = make(kind, plain)
    expected = next(iter(jr.Stream(data.source, batch_size=8, **data.options)))
    odd = os.fsdecode(b"\xff")
    for name in ("lr[0.1]", "a*b?", "é 物 #1 %20 {x}", "a\\b", "a::b", "x@2,y", odd):
        folder = plain.rename(tmp_path / name)
        monkeypatch.chdir(folder)
        inside = data.source.relative_to(plain)
        for path in (folder / inside, inside):
            # The libraries that read these two take the name for something else.
            misread = path.is_absolute() and (kind, name) in {("dataset", "a::b"), (RECORDS, odd)}
            if misread or (kind, name) == ("dataset", odd):
                with pytest.raises(jr.Refused, match="Rename it"):
                    open_source(path)
            else:
                found = next(iter(jr.Stream(path, batch_size=8, **data.options)))
                np.testing.assert_equal(found, expected)
        folder.rename(plain)


def test_a_glob_may_begin_in_a_folder_whose_name_looks_like_a_pattern(tmp_path):
    def write(folder):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text(folder * 99)

    write("set[1]")
    source = open_source(f"{tmp_path}/set[1]/*.txt", 5)
    require_known_format(source)
    assert source.about(0) == {"text": "set[1]"}
    write("set1")
    source = open_source(f"{tmp_path}/set[1]/*.txt", 3)
    assert source.about(0) == {"text": "set1"}
    with pytest.raises(jr.Refused, match=r"write .*/set\[\[\]1\]/\*\.txt"):
        require_known_format(source)
    require_known_format(open_source(f"{tmp_path}/set[[]1]/*.txt"))
