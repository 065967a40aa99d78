"""A `llama` from a Hugging Face folder, and back to one. Nothing here needs torch."""

import json
import shutil
from dataclasses import replace

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from flax import nnx
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.checkpoint.reading import contents
from jaxresume.cli.main import app
from jaxresume.job import prepare
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage.files import Path
from jaxresume.tasks.huggingface import llama, model_folder
from jaxresume.tasks.trained import Trained, model_weights
from jaxresume.tools.export import export
from tests.pretrained.models import QWEN2, qwen2_tensors, stored_tensors, text_config, write_model
from tests.support.runs import bits, flip_a_bit, saved_state

LLAMA = {"name": "llama"}
EMBEDDING = "model.embed_tokens.weight"
QUERY = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA run with an average. Its base model is `model`."""
    folder = tmp_path_factory.mktemp("tuned")
    lora = {"rank": 2, "alpha": 6, "targets": ["q_proj", "down_proj"], "also_train": "params/norm"}
    config = text_config(
        folder,
        LLAMA,
        steps=3,
        init_from=write_model(folder / "model", qwen2_tensors("bfloat16"), files=3),
        optimizer={"name": "sgd", "learning_rate": 1},
        train={"lora": lora, "ema_decay": 0.5},
    )
    jr.train(config)
    return folder, config


def merged_query(state, weights):
    adapter = state[weights]["layers"]["self_attn"]["q_proj"]
    base = qwen2_tensors("bfloat16")[f"{QUERY}.weight"].astype("float32")
    return base + 3 * (adapter["lora_a"][1] @ adapter["lora_b"][1]).T


@pytest.mark.parametrize(("only", "weights"), [(None, "ema"), ("params", "params")])
def test_a_model_goes_out_with_its_adapters_merged(tuned, tmp_path, only, weights):
    run, given = tuned[0] / "run", qwen2_tensors("bfloat16")
    result = export(run, tmp_path / "out", transformers=True, only=only)
    written, state = stored_tensors(tmp_path / "out"), saved_state(run)
    assert written.keys() == given.keys()
    assert result.bytes == sum(x.nbytes for x in written.values())
    changed = {x.split(".")[-2] for x in given if not np.array_equal(given[x], written[x])}
    assert changed == {"q_proj", "down_proj", "norm"}
    np.testing.assert_allclose(written[f"{QUERY}.weight"], merged_query(state, weights), atol=1e-6)
    np.testing.assert_array_equal(written["model.norm.weight"], state[weights]["norm"]["scale"])
    assert llama.read_shape(str(tmp_path / "out")) == llama.read_shape(str(tuned[0] / "model"))
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == 255


def test_a_large_model_is_divided_and_cast_after_the_merge(tuned, tmp_path, monkeypatch):
    run = tuned[0] / "run"
    export(run, tmp_path / "whole", transformers=True)
    monkeypatch.setattr(model_folder, "_LARGEST_FILE", 3000)
    for overwrite in (False, True):
        export(run, tmp_path / "out", transformers=True, dtype="bfloat16", overwrite=overwrite)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    files = {file.name for file in (tmp_path / "out").glob("*.safetensors")}
    assert set(index["weight_map"].values()) == files
    assert len(files) > 3
    cast = {name: x.astype("bfloat16") for name, x in stored_tensors(tmp_path / "whole").items()}
    assert bits(stored_tensors(tmp_path / "out")) == bits(cast)
    assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "bfloat16"


def test_adapters_go_out_with_what_was_trained_beside_them(tuned, tmp_path):
    folder, out = tuned[0], tmp_path / "out"
    result = CliRunner().invoke(app, ["restore", str(folder / "run"), f"--out={out}", "--peft"])
    assert result.exit_code == 0, result.output
    config, written = json.loads((out / "adapter_config.json").read_text()), stored_tensors(out)
    assert config["base_model_name_or_path"] == str(folder / "model")
    assert (config["r"], config["lora_alpha"]) == (2, 6)
    assert config["target_modules"] == ["down_proj", "q_proj"]
    assert config["modules_to_save"] == ["model.norm"]
    assert len(written) == 2 * 2 * 2 + 1
    a, b = (written[f"base_model.model.{QUERY}.lora_{x}.weight"] for x in "AB")
    merged = qwen2_tensors("bfloat16")[f"{QUERY}.weight"].astype("float32") + 3 * b @ a
    np.testing.assert_allclose(merged, merged_query(saved_state(folder / "run"), "ema"), atol=1e-6)
    with pytest.raises(jr.Refused, match="folder of other files"):
        export(folder / "run", folder / "model", peft=True, overwrite=True)
    with pytest.raises(jr.Refused, match="Give one"):
        export(folder / "run", tmp_path / "both", peft=True, transformers=True)


@pytest.mark.full
def test_adapters_that_went_on_from_another_run_name_its_base_model(tuned, tmp_path, caplog):
    folder, config = tuned
    for alpha, base in ((6, str(folder / "model")), (5, None)):
        run, out = tmp_path / f"run{alpha}", tmp_path / f"out{alpha}"
        changes = {"run_dir": run, "init_from": folder / "run"}
        jr.train(config | changes, [f"train.lora.alpha={alpha}"])
        export(run, out, peft=True)
        assert (
            json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == base
        )
        assert ("is left empty" in caplog.text) == (base is None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"also_train": ["embed_tokens"]}, "also the model's last layer"),
        ({"also_train": ["q_proj/bias"]}, "cannot do both for one layer"),
    ],
)
def test_what_peft_cannot_hold_is_refused(tuned, tmp_path, change, words):
    trained = Trained(
        model_weights(contents.read_checked(Path(tuned[0], "run/checkpoints/3")), None)
    )
    trained.lora = replace(trained.lora, **change)
    with pytest.raises(jr.Refused, match=f"{words}.*--transformers"):
        llama.export_adapters(tmp_path, trained)


def test_a_part_of_the_model_is_not_exported_as_a_model(tuned, tmp_path):
    with pytest.raises(jr.Refused, match=r"no embed_tokens/embedding\. Leave out --only"):
        export(tuned[0] / "run", tmp_path / "out", transformers=True, only="params/layers")
    assert not list(tmp_path.iterdir())


def test_peft_refuses_a_run_without_adapters(tmp_path):
    with pytest.raises(jr.Refused, match=r"run with train\.lora.*--transformers"):
        export("tests/fixtures/format-1/run", tmp_path / "out", peft=True)
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_is_not_exported(tuned, tmp_path):
    run = shutil.copytree(tuned[0] / "run", tmp_path / "run")
    flip_a_bit(max(run.rglob("d/*"), key=lambda file: file.stat().st_size))
    with pytest.raises(jr.errors.Error, match="does not match its digest"):
        export(run, tmp_path / "out", transformers=True)
    assert not (tmp_path / "out").exists()


def test_a_resume_and_a_new_run_take_the_shape_from_the_run(tuned, tmp_path):
    folder, config = tuned
    shape = llama.read_shape(str(folder / "model"))
    for changes in ({"init_from": "no/model"}, {"run_dir": tmp_path, "init_from": folder / "run"}):
        keys = prepare(config | changes, ()).config.task.model_extra
        assert {key: keys.get(key) for key in shape} == shape


def started(config):
    """The parameters that `init_from` gives, with nothing compiled."""
    job = prepare(config, ())
    model = jax.eval_shape(lambda: job.task.model(nnx.Rngs(0)))
    shapes = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    params = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), shapes)
    return job.init_from({"params": params})["params"]


def test_of_two_tied_tensors_either_or_both_may_be_stored(tmp_path):
    tensors = qwen2_tensors() | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2)}
    table = tensors.pop(EMBEDDING)
    config = text_config(tmp_path, LLAMA, init_from=tmp_path / "model")
    for names in ([EMBEDDING, "lm_head.weight"], ["lm_head.weight"]):
        write_model(tmp_path / "model", tensors | dict.fromkeys(names, table))
        np.testing.assert_array_equal(started(config)["embed_tokens"]["embedding"], table)
    write_model(tmp_path / "model", tensors | {EMBEDDING: table, "lm_head.weight": table + 1})
    with pytest.raises(jr.Refused, match=r"tie_word_embeddings, but its lm_head\.weight differs"):
        started(config)


def test_records_may_be_as_long_as_a_sliding_window_and_no_longer(tmp_path):
    model = write_model(tmp_path, {}, {"model_type": "mistral", "sliding_window": 16})
    config = text_config(tmp_path, LLAMA, init_from=model)
    assert prepare(config, ()).config.task.sliding_window == 16
    with pytest.raises(jr.Refused, match="sliding_window"):
        prepare(config, ["data.sequence_length=17"])


@pytest.mark.parametrize(
    ("features", "asked", "written"),
    [
        ((), "mistral", "mistral"),
        (("qkv_bias", "out_bias", "mlp_bias"), "llama", "llama"),
        (("qkv_bias",), "llama", "qwen2"),
        (("qk_norm",), "llama", "qwen3"),
        (("qk_norm", "mlp_bias"), "qwen3", None),
        (("out_bias",), "llama", None),
    ],
)
def test_the_model_type_is_one_that_has_the_features(features, asked, written):
    keys = {name: name in features for name in llama.FEATURES}
    keys |= {"model_type": asked, "width": 16, "heads": 4}
    if written:
        assert llama.model_type_for(keys) == written
    else:
        with pytest.raises(jr.Refused, match=f"No model type .*task.{features[0]}"):
            llama.model_type_for(keys)


def test_a_restart_before_the_first_checkpoint_keeps_its_commit(tuned, tmp_path, monkeypatch):
    """The real client, offline, on a cache in which the branch main moves."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, old, new = tmp_path / "models--some--model", "a" * 40, "b" * 40
    for seed, commit in enumerate((old, new)):
        write_model(repository / "snapshots" / commit, qwen2_tensors(seed=seed), QWEN2, files=2)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    config = text_config(tmp_path, LLAMA, init_from="some/model")

    def seed_of(config):
        table = started(config)["embed_tokens"]["embedding"]
        return [np.array_equal(table, qwen2_tensors(seed=n)[EMBEDDING]) for n in (0, 1)].index(True)

    directory, attempt = RunDirectory(tmp_path / "run"), RunDirectory(tuned[0] / "run").latest()
    directory.path.mkdir()
    directory.create()
    directory.begin(replace(attempt, config=prepare(config, ()).config.model_dump(mode="json")))
    (repository / "refs/main").write_text(new)
    assert seed_of(config) == 0
    assert seed_of(config | {"init_from": f"some/model@{new}"}) == 1
    assert seed_of(config | {"run_dir": tmp_path / "other"}) == 1
    with pytest.raises(jr.ReadFailed, match="could not be fetched"):
        prepare(config | {"init_from": "some/model@dev"}, ())


@pytest.mark.parametrize(("context", "exported"), [(None, 128), (8, 8)])
def test_an_export_warns_if_it_cannot_know_the_trained_length(tmp_path, caplog, context, exported):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).integers(0, 256, (8, 9)))
    task = {"name": "llama", "layers": 1, "heads": 2, "width": 16, "context": context}
    data = {"train": str(tmp_path / "rows.npy"), "batch_size": 4}
    jr.train({"run_dir": str(tmp_path / "run"), "task": task, "data": data, "train": {"steps": 1}})
    export(tmp_path / "run", tmp_path / "out", transformers=True)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["max_position_embeddings"] == exported
    assert ("max_position_embeddings is 128" in caplog.text) == (context is None)
