"""A run goes on reading its files as it began to."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.sources import Windows
from jaxresume.tools.records import records
from tests.support.configs import train_until
from tests.support.runs import assert_same_run, history
from tests.support.token_files import FIXTURES, GPT2, documents, flat, write_llmc, write_megatron

TOKENS = flat(documents(GPT2))


def train(directory, source, steps, **options):
    """Returns a number that depends on every value of every batch, and on their order."""
    stream = jr.Stream(source, batch_size=4, **options)
    with jr.Run(directory, {"sum": jnp.int32(0)}, stream, steps=steps) as run:
        for batch in run:
            total = sum(int(np.sum(column, dtype=int)) for column in map(np.array, batch.values()))
            run.state = {"sum": jnp.int32((3 * int(run.state["sum"]) + total) % 1_000_003)}
    return int(run.state["sum"])


def assert_resumes(tmp_path, begin_with, go_on_with):
    """Each is a source, and the options to read it with."""
    train(tmp_path / "run", begin_with[0], 2, **begin_with[1])
    resumed = train(tmp_path / "run", go_on_with[0], 5, **go_on_with[1])
    assert resumed == train(tmp_path / "baseline", begin_with[0], 5, **begin_with[1])
    assert history(tmp_path / "run") == history(tmp_path / "baseline")


def test_a_run_of_version_0_1_on_the_bytes_of_shards_goes_on_so(tmp_path, caplog):
    shutil.copytree(FIXTURES.parent / "shards-as-bytes", tmp_path, dirs_exist_ok=True)
    resumed = train(tmp_path / "begun", FIXTURES / "llmc-gpt-2", 5, sequence_length=64)
    assert history(tmp_path / "begun") == history(tmp_path / "finished")
    assert resumed == train(tmp_path / "finished", FIXTURES / "llmc-gpt-2", 5, sequence_length=64)
    assert "began by reading" in caplog.text


def test_such_a_run_evaluates_on_bytes_too(tmp_path):
    shutil.copytree(FIXTURES.parent / "shards-as-bytes/begun", tmp_path / "run")
    stream = jr.Stream(FIXTURES / "llmc-gpt-2", batch_size=4, sequence_length=64)
    held_out = jr.Stream(FIXTURES / "modded-nanogpt", batch_size=64, sequence_length=64, epochs=1)
    with jr.Run(tmp_path / "run", {"sum": jnp.int32(0)}, stream, steps=3) as run:
        for _ in run:
            run.state = {"sum": run.state["sum"] + 1}
            types = [batch["tokens"].dtype for batch in run.batches(held_out)]
    assert types == [np.uint8]


def test_a_run_on_a_shard_with_its_header_as_tokens_goes_on_so(tmp_path):
    shard = write_llmc(tmp_path / "a.bin", TOKENS)
    with_header = Windows(np.fromfile(shard, "uint16"), 8, "the shard")
    assert_resumes(tmp_path, (with_header, {}), (shard, {"sequence_length": 8, "format": "uint16"}))


def test_a_mixture_with_npy_shards_as_columns_goes_on_so(tmp_path):
    (folder := tmp_path / "data").mkdir()
    columns = {"inputs": np.arange(30), "labels": np.arange(30) % 3}
    for key, column in columns.items():
        np.save(folder / key, column)
    mixture = jr.Mixture({"a": folder, "b": folder}, {"a": 1, "b": 2})
    assert_resumes(tmp_path, (mixture, {}), (mixture, {"sequence_length": 8}))


def test_a_run_keeps_its_integer_type_on_a_copy_in_another_format(tmp_path):
    np.save(tmp_path / "all.npy", TOKENS.astype("int64"))
    options = {"sequence_length": 8}
    assert_resumes(tmp_path, (tmp_path / "all.npy", options), (FIXTURES / "megatron", options))
    other = write_llmc(tmp_path / "other.bin", TOKENS[::-1])
    with pytest.raises(jr.Refused, match="training data has changed"):
        train(tmp_path / "run", other, 6, **options)


def gpt_config(folder, train, **data):
    return {
        "run_dir": str(folder / "run"),
        "task": {"name": "gpt", "layers": 1, "heads": 1, "width": 8},
        "data": {"train": str(train), "batch_size": 4, **data},
        "train": {"steps": 6},
    }


@pytest.mark.full
def test_the_trainer_goes_on_with_bytes_also_where_the_header_is_wrong(tmp_path):
    write_llmc(tmp_path / "val.bin", TOKENS)
    shard = write_llmc(tmp_path / "train.bin", TOKENS)
    shard.write_bytes(shard.read_bytes()[:-3])
    config = gpt_config(tmp_path, shard, eval=str(tmp_path / "val.bin"))
    with pytest.raises(jr.Refused, match="cut short"):
        jr.train(config)
    train_until(2, config, "data.format=bytes")
    jr.train(config)
    jr.train(config, ["data.format=bytes", f"run_dir={tmp_path}/baseline"])
    assert_same_run(tmp_path / "run", tmp_path / "baseline")
    assert "text" in records(tmp_path / "run", 6).rows[0]


@pytest.mark.full
def test_the_trainer_resumes_on_copies_that_are_cut_and_stored_otherwise(tmp_path):
    tokens = np.arange(4000) * 7919 % 256
    for name in ("npy", "llmc", "megatron"):
        (tmp_path / name).mkdir()
    for number, part in enumerate(np.split(tokens, 4)):
        np.save(tmp_path / f"npy/{number}.npy", part)
    for number, part in enumerate(np.split(tokens, [1, 1, 2999])):
        write_llmc(tmp_path / f"llmc/{number}.bin", part)
    write_megatron(tmp_path / "megatron/all", np.split(tokens, 10), "int32")
    config = gpt_config(tmp_path, tmp_path / "npy")  # With no sequence_length: the task asks.
    train_until(1, config)
    train_until(3, config, f"data.train={tmp_path}/llmc/*.bin")
    jr.train(config, [f"data.train={tmp_path}/megatron/all"])
    jr.train(config, [f"run_dir={tmp_path}/baseline"])
    assert_same_run(tmp_path / "run", tmp_path / "baseline")
