"""Each key of a config.json is read, known to be harmless, or refused by name."""

import pytest

import jaxresume as jr
from jaxresume.tasks.huggingface import gpt2, llama_config
from tests.pretrained.models import write_model

SCALING = {
    "factor": 32.0,
    "high_freq_factor": 4.0,
    "low_freq_factor": 1.0,
    "original_max_position_embeddings": 8192,
}
# The keys that the published configs have beside their sizes.
USUAL = {
    "attention_dropout": 0.0,
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.42.3",
    "use_cache": True,
}
SMOLLM2 = {
    "is_llama_config": True,
    "pretraining_tp": 1,
    "rope_interleaved": False,
    "rope_scaling": None,
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
}
UNSLOTH = {"_name_or_path": "x", "pad_token_id": 4, "unsloth_fixed": True, "unsloth_version": "1"}
QWEN = {"max_window_layers": 21, "sliding_window": 32768, "use_sliding_window": False}


def read(kind, **keys):
    return llama_config.read("that", {"model_type": kind, **USUAL, **keys})


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        ("llama", SMOLLM2, {"kv_heads": 32, "head_size": 128, "context": 2048, "qk_norm": False}),
        ("llama", {**UNSLOTH, "attention_bias": True}, {"qkv_bias": True, "out_bias": True}),
        ("llama", {"architectures": ["LLaMAForCausalLM"], "mlp_bias": True}, {"mlp_bias": True}),
        ("qwen2", {**QWEN, "use_mrope": False}, {"qkv_bias": True, "out_bias": False}),
        ("qwen2", {"num_attention_heads": 64}, {"kv_heads": 32, "head_size": 64}),
        ("qwen2", {"num_attention_heads": 64, "num_key_value_heads": None}, {"kv_heads": 64}),
        ("qwen3", {"hidden_size": 1024}, {"head_size": 128, "qk_norm": True, "qkv_bias": False}),
        ("mistral", {"head_dim": None}, {"kv_heads": 8, "hidden": 14336, "norm_epsilon": 1e-6}),
    ],
)
def test_published_configs_pass_and_each_type_has_its_own_defaults(kind, keys, expected):
    shape = read(kind, **keys)
    assert {key: shape[key] for key in expected} == expected
    assert set(shape) == set(llama_config.SHAPE_KEYS)


def test_both_spellings_of_rotary_positions_mean_the_same():
    old = read("llama", rope_theta=5e5, rope_scaling={"rope_type": "llama3", **SCALING})
    new = read("llama", rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **SCALING})
    assert old == new
    assert (old["rope_theta"], old["rope_scaling"]) == (5e5, SCALING)
    plain = read("qwen3", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    assert (plain["rope_theta"], plain["rope_scaling"]) == (1e6, None)


@pytest.mark.parametrize(
    ("kind", "keys", "window"),
    [
        ("mistral", {}, 4096),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", QWEN, None),
        ("qwen2", {**QWEN, "use_sliding_window": True}, 32768),
        ("qwen2", {**QWEN, "use_sliding_window": True, "max_window_layers": 32}, None),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["full_attention"] * 32}, None),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 32}, 4096),
    ],
)
def test_a_sliding_window_counts_only_if_a_layer_has_it(kind, keys, window):
    assert read(kind, **keys)["sliding_window"] == window


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_scaling.*yarn"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.*linear"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor"),
        ("llama", {"rope_parameters": {"mrope_section": [1]}}, "mrope_section"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout: 0.1"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act: "gelu"'),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"logit_scale": 2, "num_experts": 8}, "not know.*logit_scale, num_experts"),
        ("llama", {"hidden_size": "4096"}, "hidden_size of that must be a whole number"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings .* true or false"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", {"layer_types": ["linear_attention"]}, "layer_types.*linear_attention"),
        ("gemma2", {}, "model_type 'gemma2'"),
        ("gpt2", {}, "Set task.name to gpt"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(kind, keys, words):
    with pytest.raises(jr.Refused, match=words):
        read(kind, **keys)


def test_gpt_sends_a_qwen_to_the_other_task(tmp_path):
    with pytest.raises(jr.Refused, match=r"is a qwen2 model.*Set task\.name to llama"):
        gpt2.read_shape(write_model(tmp_path, {}))
