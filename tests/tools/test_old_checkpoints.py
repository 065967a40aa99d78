"""The checkpoint commands on what old versions of Orbax and Flax wrote: see old_libraries.py."""

import json
import pickle
import shutil

import jax.numpy as jnp
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization

import jaxresume as jr
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import entries
from jaxresume.run.checkpoints import checkpoints
from jaxresume.tools.export import export
from jaxresume.tools.inspect import inspect
from jaxresume.tools.verify import verify
from tests.support.runs import ROOT, bits
from tests.tools.old_libraries import tree
from tests.tools.test_checkpoint_commands import command

OLD = ROOT / "tests/fixtures/old-libraries"
STEPS = {
    "orbax-0.2": [10],
    "orbax-0.2/10": [10],
    "orbax-0.4-items": [9, 10],
    "orbax-0.4-items/10": [10],
    "orbax-0.4-items/10/params": [None],
    "orbax-0.4-mixed": [None],
    "flax-0.7": [9, 10],
    "flax-0.7/model-10": [10],
    "flax-0.7-files": [9, 10],
    "flax-0.7-files/checkpoint_10": [10],
}


def arrays(state):
    """Without moments/1, a NumPy scalar that some versions store as a Python float."""
    return {name: value for name, value in bits(state).items() if name != "moments/1"}


def steps(path):
    return [row.step for row in checkpoints(path)]


@pytest.mark.parametrize("name", STEPS)
def test_every_command_opens_it(name, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_PIECE_ELEMENTS", 5)
    path, wanted = OLD / name, arrays(tree(10))
    rows = json.loads(command("checkpoints", path, "--json")[1])
    assert [row["step"] for row in rows] == STEPS[name]
    assert all(row["bytes"] and not row["problem"] for row in rows)
    leaves = json.loads(command("inspect", path, "--stats", "--json")[1])["leaves"]
    largest = {leaf["name"]: leaf["statistics"]["max"] for leaf in leaves}
    assert (largest["dense/kernel"], largest["moments/1"], len(largest)) == (21, 0.5, 5)
    assert command("verify", path)[0] == 0
    assert command("diff", path, OLD / "flax-0.7", "--only", "dense")[0] == 0
    assert command("diff", path, OLD / "flax-0.7/model-9", "--only", "dense")[0] == 1
    assert command("restore", path, "--out", tmp_path / "w.safetensors")[0] == 0
    assert arrays(safetensors.numpy.load_file(tmp_path / "w.safetensors")) == wanted
    export(path, tmp_path / "orbax")
    assert arrays(ocp.PyTreeCheckpointer().restore(tmp_path / "orbax")) == wanted
    assert arrays(jr.restore(path)) == arrays(jr.restore(path, like=tree(0))) == wanted


def test_an_old_managers_metrics_and_json_items_are_read():
    best = inspect(OLD / "orbax-0.4-items", "best")
    assert best.items == {"data/metadata": {"next_index": 9}}


def test_several_old_items_go_under_their_names(tmp_path):
    for name in ("params", "ema2"):
        shutil.copytree(OLD / "orbax-0.4-items/9/params", tmp_path / "9" / name)
    shutil.copytree(OLD / "orbax-0.2/10/default", tmp_path / "9/older")
    for path in (tmp_path, tmp_path / "9"):
        assert {name: int(x["step"]) for name, x in jr.restore(path).items()} == {
            "params": 9,
            "ema2": 9,
            "older": 10,
        }
    (tmp_path / "9/params/_METADATA").unlink()
    assert arrays(jr.restore(tmp_path, only="params")) == arrays(tree(9))
    (tmp_path / "9/params/checkpoint").unlink()
    assert not verify(tmp_path).ok


def test_strings_and_empty_nodes_come_back_as_stock_orbax_gives_them():
    step = OLD / "flax-0.7-odd-leaves/checkpoint_1"
    restored = jr.restore(step)
    assert (restored["name"], restored["adam"][0]["count"]) == ("tiny", 0)
    assert restored == ocp.PyTreeCheckpointer().restore(step)


def test_every_kind_of_value_in_a_flax_file_comes_back(tmp_path):
    numbers = {"empty": np.zeros((0, 2), "int8"), "byte": np.ones(3, jnp.float8_e4m3fn), "z": 1j}
    others = {"name": "tiny", "none": None, "hollow": {}, "list": [True, 2.5]}
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize(numbers | others))
    restored = jr.restore(tmp_path / "flax_model.msgpack")
    assert bits({name: restored.pop(name) for name in numbers}) == bits(numbers)
    assert restored == others


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["model-9", "model-10", "model-11.orbax-checkpoint-tmp-17"], [9, 10]),
        (["step10", "step9"], [9, 10]),
        (["ckpt.10", "ckpt.9"], [9, 10]),
        (["gpt2-v1-0010.ckpt", "gpt2-v1-0009.ckpt"], [9, 10]),
        (["9", "best_10", "copy-11"], [9, 10]),
        (["actor-9", "critic-10"], "several series of steps: actor-9, critic-10"),
        (["model-9", "model-09"], "are step 9"),
        (["checkpoint_0.5", "checkpoint_0.25"], "not a run, a folder of steps"),
    ],
)
def test_steps_are_ordered_by_their_numbers_whatever_the_prefix(tmp_path, names, wanted):
    for name in names:
        shutil.copytree(OLD / "flax-0.7/model-9", tmp_path / name)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model-10"')  # TensorFlow's
    if isinstance(wanted, list):
        assert steps(tmp_path) == wanted
    else:
        with pytest.raises(jr.Refused, match=wanted):
            steps(tmp_path)


@pytest.mark.parametrize("file", ["flax-0.7/model-10/checkpoint", "flax-0.7-files/checkpoint_10"])
@pytest.mark.parametrize(
    "harm", [lambda x: x[:-9], lambda x: b"", lambda x: bytes(len(x)), lambda x: x + x]
)
def test_a_damaged_msgpack_file_is_damage_and_its_step_stays_the_latest(tmp_path, file, harm):
    folder, _, name = file.partition("/")
    copy = shutil.copytree(OLD / folder, tmp_path / "copy")
    (copy / name).write_bytes(harm((copy / name).read_bytes()))
    assert [bool(verdict.problems) for verdict in verify(copy).checkpoints] == [False, True]
    with pytest.raises(Damaged, match="10 is damaged"):
        jr.restore(copy)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"w": 1}), "is not a run"),
        (msgpack.packb({"w": msgpack.ExtType(9, pickle.dumps(1))}), "a type that Flax and Orbax"),
        (
            msgpack.packb({"w": msgpack.ExtType(1, msgpack.packb([[1], "object", bytes(8)]))}),
            "not of numbers",
        ),
        (msgpack.packb({"w": {"driver": "zarr", "kvstore": {"path": "w"}}}), "as T5X"),
        (msgpack.packb({"w": "//GDAPlaceholder:w"}), "keeps w elsewhere"),
        (msgpack.packb({"w": "PLACEHOLDER://w"}), "Name the folder"),
    ],
    ids=["pickle", "extension", "objects", "t5x", "multiprocess", "placeholder"],
)
def test_a_file_that_is_not_plain_data_is_refused(tmp_path, content, message):
    (tmp_path / "checkpoint_1").write_bytes(content)
    with pytest.raises(jr.Refused, match=message):
        jr.restore(tmp_path / "checkpoint_1")
