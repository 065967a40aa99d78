"""Fixtures for the tests that compare with `transformers`."""

import pytest

SIZES = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "vocab_size": 256,
    "max_position_embeddings": 64,
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def make(torch, transformers, tmp_path):
    """Save a model in which no bias and no norm's scale has its initial value."""

    def make(kind, dtype=torch.float32, **keys):
        sizes = {"n_layer": 2, "n_head": 4, "n_embd": 32, "vocab_size": 256, "n_positions": 16}
        config = transformers.AutoConfig.for_model(
            kind, **(sizes if kind == "gpt2" else SIZES) | keys
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.15 * torch.randn_like(weight)
        model.to(dtype).save_pretrained(tmp_path / "model", max_shard_size="20KB")
        assert (tmp_path / "model/model.safetensors.index.json").exists()
        return str(tmp_path / "model")

    return make


@pytest.fixture
def load(torch, transformers):
    def load(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        return model.eval()

    return load
