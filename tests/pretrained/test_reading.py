"""`jr.Pretrained`: from safetensors files into shards."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxresume as jr
from jaxresume.checkpoint.reading import shards
from jaxresume.storage.disk import Disk
from jaxresume.tasks.huggingface import pretrained
from tests.pretrained.models import random, write_model

STORED = {
    "stack": jr.StoredAs("layers.{layer}.weight", transposed=True),
    "scales": jr.StoredAs("layers.{layer}.scale"),
    "table": "table",
    "gain": "gain",
}
SHAPES = {
    **{f"layers.{n}.weight": (12, 8) for n in range(4)},
    **{f"layers.{n}.scale": () for n in range(4)},
    "table": (20, 8),
    "gain": (),
}


def placed(shape, *spec):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("fsdp", "tensor"))
    return jax.device_put(np.ones(shape, np.float32), NamedSharding(mesh, PartitionSpec(*spec)))


def params(*spec):
    stack, table = placed((4, 8, 12), *spec), placed((20, 8), *spec[1:])
    return {"stack": stack, "scales": placed((4,), *spec[:1]), "table": table, "gain": placed(())}


def read(model, **options):
    return jr.Pretrained(str(model)).read_weights(params(), STORED.__getitem__, **options)


@pytest.mark.parametrize(
    ("dtype", "files", "spec", "on_devices"),
    [
        ("float32", 1, (), False),
        ("bfloat16", 3, (None, "fsdp", "tensor"), False),
        ("float16", 2, (None, None, ("tensor", "fsdp")), False),
        ("float32", 1, ("tensor", "fsdp"), False),
        ("bfloat16", 2, (None, "tensor"), True),
    ],
)
def test_tensors_reach_their_shards(tmp_path, monkeypatch, dtype, files, spec, on_devices):
    monkeypatch.setattr(pretrained, "_PIECE_ELEMENTS", 40 if not on_devices else 48)
    monkeypatch.setattr(shards, "_SMALL_BYTES", 1000 if on_devices else 2**20)
    tensors, initial = random(SHAPES, dtype), params(*spec)
    shardings = jax.tree.map(lambda x: x.sharding, initial)
    model = jr.Pretrained(write_model(tmp_path, tensors, files=files))
    loaded = model.read_weights(initial, STORED.__getitem__)
    expected = {
        "stack": np.stack([tensors[f"layers.{n}.weight"].T for n in range(4)]),
        "scales": np.stack([tensors[f"layers.{n}.scale"] for n in range(4)]),
        "table": tensors["table"],
        "gain": tensors["gain"],
    }
    for name, leaf in loaded.items():
        assert (leaf.dtype, leaf.sharding) == (np.float32, shardings[name])
        for shard in leaf.addressable_shards:
            np.testing.assert_array_equal(shard.data, expected[name][shard.index].astype("float32"))
        assert initial[name].is_deleted()


def test_the_host_holds_no_whole_stack_and_reads_each_byte_once(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_PIECE_ELEMENTS", 2**14)
    monkeypatch.setattr(shards, "_SMALL_BYTES", 2**18)
    model = write_model(tmp_path, random({f"{n}": (512, 256) for n in range(16)}, "bfloat16"))
    counts, read_part = [], Disk.read_part
    monkeypatch.setattr(Disk, "read_part", lambda *x: counts.append(x[-1]) or read_part(*x))
    stack = placed((16, 256, 512), None, "fsdp")
    size = stack.nbytes
    tracemalloc.start()
    try:
        jr.Pretrained(model).read_weights(stack, lambda _: jr.StoredAs("{layer}", True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 3
    assert sum(counts) == (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "spec", [(None, "fsdp", "tensor"), (None, "tensor", "fsdp"), (None, "fsdp")]
)
def test_moving_a_weight_from_its_rows_never_gathers_it(spec):
    weight = placed((4, 8, 12), *spec)
    by_rows = pretrained.cut_between_rows(STORED["stack"], weight.shape, weight.sharding)
    assert by_rows.shard_shape(weight.shape)[:2] == (4, 8)
    read = jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=by_rows)
    program = jax.jit(jax.numpy.copy, out_shardings=weight.sharding).lower(read).compile().as_text()
    assert "all-to-all" in program
    assert "all-gather" not in program


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layers.2.weight": None}, r"lacks the weights layers\.2\.weight"),
        ({"layers.4.weight": np.ones(1)}, r"would not use: layers\.4\.weight"),
        ({"table": np.ones((8, 20))}, r"table of .* has the shape \(8, 20\), not \(20, 8\)"),
        ({"table": np.ones((20, 8), np.int8)}, "is int8, and quantization is not implemented"),
        ({"table": np.full((20, 8), np.nan)}, "damaged: table in .* holds NaN"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, change, words):
    tensors = {name: x for name, x in (random(SHAPES) | change).items() if x is not None}
    with pytest.raises(jr.Refused, match=words):
        read(write_model(tmp_path, tensors))


def test_tensors_that_are_named_in_ignore_may_be_left_over(tmp_path):
    tensors = random(SHAPES | {"layers.0.inv_freq": (3,)})
    assert read(write_model(tmp_path, tensors), ignore=["*.inv_freq"])["gain"] == tensors["gain"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x[:-1], "bytes, and its header describes"),
        (lambda x: x + b"\0", "bytes, and its header describes"),
        (lambda x: x[:30], "does not begin with a whole safetensors header"),
        (lambda x: b"", "has only 0 bytes"),
        (lambda x: b"<!DOCTYPE html>" * 9, "does not begin with a whole"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda x: x.replace(b'"shape"', b'"shope"', 1), "garbled header"),
        (lambda x: x.replace(b"[12,8]", b"[12,9]", 1), "garbled header"),
        (lambda x: x.replace(b"[0,4]", b"[1,5]", 1), "a gap or an overlap"),
        (lambda x: x.replace(b"F32", b"X32", 1), "has the type X32"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, spoil, words):
    write_model(tmp_path, random(SHAPES), files=2)
    file = tmp_path / "model-00002-of-00002.safetensors"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(jr.Refused, match=f"{file.name}.*{words}"):
        read(tmp_path)


def test_missing_files_have_a_way_out(tmp_path):
    write_model(tmp_path, random(SHAPES), files=2)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    index = tmp_path / "model.safetensors.index.json"

    def refused(words):
        with pytest.raises(jr.Refused, match=words):
            read(tmp_path)

    second.write_bytes(first.read_bytes())
    refused("is in both")
    second.unlink()
    refused(f"lacks {second.name}, which its index names")
    index.write_text(json.dumps({"weight_map": {"table": "../model.safetensors"}}))
    refused("needs a weight_map that names files beside it")
    index.write_text("{")
    refused("index.json of .* is not a JSON object")
    index.rename(tmp_path / "pytorch_model.bin")
    refused(r"pytorch_model\.bin, are not read.*save_pretrained")
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    refused("holds PEFT adapters.*Start from some/base.*merge_and_unload")
    (tmp_path / "config.json").unlink()
    refused("holds PEFT adapters")
