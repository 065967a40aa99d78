"""The config.json of a Llama, Qwen2, Qwen3 or Mistral model, as keys of the task `llama`.

Every key of a config is read, known to be harmless, or refused.
"""

import json
from collections.abc import Mapping
from typing import NoReturn

from jaxresume.errors import Refused, whole_number
from jaxresume.storage.documents import Document

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mistral": "MistralForCausalLM",
}
# The task's keys, and their names in Hugging Face's config.json.
SIZES = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
}
FEATURES = ("qkv_bias", "out_bias", "mlp_bias", "qk_norm")
SHAPE_KEYS = (
    *SIZES,
    *FEATURES,
    *("tie_embeddings", "norm_epsilon", "rope_theta", "rope_scaling"),
    *("sliding_window", "model_type"),
)

# What transformers takes for a key that is missing. None means that it follows from other keys.
_COMMON: Document = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "head_dim": None,
    "hidden_size": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "layer_types": None,
}
_QWEN: Document = {
    **_COMMON,
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, Document] = {
    "llama": {
        **_COMMON,
        "num_key_value_heads": None,
        "intermediate_size": 11008,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
        "sliding_window": None,
    },
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128, "attention_bias": False},
    "mistral": {
        **_COMMON,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "vocab_size": 32000,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
}

# Keys for features that the task lacks. Each has a description, and the values that turn it off.
_NOT_IMPLEMENTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "hidden_act": ("an activation other than SiLU", ("silu", "swish")),
    "attention_dropout": ("attention dropout", (0, None)),
    "partial_rotary_factor": ("rotating only a part of each head", (1, None)),
    "rope_interleaved": ("the interleaved layout of rotary positions", (False, None)),
    "use_mrope": ("multimodal rotary positions", (False, None)),
    "quantization_config": ("quantization", (None,)),
    "quantization": ("quantization", (None,)),
    "compression_config": ("quantization", (None,)),
    "auto_map": ("running a model's own code", (None, {})),
    "is_causal": ("attention in both directions", (True, None)),
    "is_encoder_decoder": ("an encoder", (False, None)),
    "add_cross_attention": ("cross-attention", (False, None)),
    "pruned_heads": ("pruning of heads", ({}, None)),
    "per_layer_config": ("a config for each layer", ({}, None)),
    # These two are read for the types that have them.
    "attention_bias": ("that choice of biases for this model_type", (False, None)),
    "mlp_bias": ("that choice of biases for this model_type", (False, None)),
}

# Keys that have no effect on the logits.
_HARMLESS = {
    # Where the file came from
    *("_name_or_path", "name_or_path", "model_name", "_commit_hash", "_from_model_config"),
    *("transformers_version", "transformers.js_config", "unsloth_fixed", "unsloth_version"),
    *("is_llama_config", "initializer_range", "pretraining_tp", "finetuning_task"),
    # How transformers computes it
    *("dtype", "torch_dtype", "use_bfloat16", "use_cache", "cache_implementation"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset"),
    *("_flash_attn_2_enabled", "gradient_checkpointing", "chunk_size_feed_forward"),
    *("torchscript", "tf_legacy_loss", "return_dict", "output_attentions", "output_past"),
    *("output_hidden_states", "is_decoder", "tie_encoder_decoder", "cross_attention_hidden_size"),
    # Other heads, which `architectures` would name
    *("id2label", "label2id", "num_labels", "problem_type"),
    # The tokenizer
    *("tokenizer_class", "bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id"),
    *("unk_token_id", "decoder_start_token_id", "prefix", "max_sequence_length"),
    # Generation, whose settings older versions of transformers wrote here
    *("task_specific_params", "max_length", "min_length", "max_new_tokens", "do_sample"),
    *("temperature", "top_k", "top_p", "typical_p", "early_stopping", "num_beams"),
    *("num_beam_groups", "diversity_penalty", "repetition_penalty", "length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "output_scores"),
    *("num_return_sequences", "return_dict_in_generate", "remove_invalid_values"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens"),
}

_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_EDIT_A_COPY = "remove that key from the config.json of a local copy"


def read(name: str, given: Document) -> dict[str, object]:
    """Translate `given`, the config.json of the model `name`, into the task's keys."""
    kind = _model_type(name, given)
    _require_implemented(name, kind, given)
    config = {**_DEFAULTS[kind], **given}
    sizes = _sizes(name, config)
    for key in ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window"):
        if not isinstance(config.get(key), bool | None):
            raise Refused(f"The {key} of {name} must be true or false, not {config[key]!r}.")
    attention_bias = kind != "qwen2" and bool(config.get("attention_bias"))
    return {
        "model_type": kind,
        **sizes,
        "qkv_bias": attention_bias or kind == "qwen2",
        "out_bias": attention_bias,
        "mlp_bias": bool(config.get("mlp_bias")),
        "qk_norm": kind == "qwen3",
        "tie_embeddings": bool(config["tie_word_embeddings"]),
        "norm_epsilon": config["rms_norm_eps"],
        **_rotary(name, config),
        "sliding_window": _sliding_window(name, config, sizes["layers"]),
    }


def _model_type(name: str, given: Document) -> str:
    kind = given.get("model_type")
    if kind == "gpt2":
        raise Refused(f"{name} is a GPT-2, not a model of the task llama. Set task.name to gpt.")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise Refused(
            f"{name} has the model_type {kind!r}, and the task llama reads only "
            f"{', '.join(ARCHITECTURES)}. Another model needs a jr.Family of your own."
        )
    named = given.get("architectures") or [ARCHITECTURES[kind]]
    # The first conversions of Llama spell it LLaMAForCausalLM.
    if str(named).lower() != str([ARCHITECTURES[kind]]).lower():
        _refuse(name, "architectures", named, f"a head other than that of {ARCHITECTURES[kind]}")
    return kind


def _require_implemented(name: str, kind: str, given: Document) -> None:
    read_here = {"model_type", "architectures", *_DEFAULTS[kind]}
    unknown = []
    for key, value in given.items():
        if key in read_here or key in _HARMLESS:
            continue
        if key not in _NOT_IMPLEMENTED:
            unknown.append(key)
            continue
        feature, off = _NOT_IMPLEMENTED[key]
        always_on = kind == "qwen2" and key == "attention_bias"
        if value not in ((True, None) if always_on else off):
            _refuse(name, key, value, feature)
    if unknown:
        raise Refused(
            f"The config of {name} has keys that the task llama does not know for a {kind} model: "
            f"{', '.join(unknown)}. They may change what the model computes. If one does not, "
            f"{_EDIT_A_COPY}."
        )


def _sizes(name: str, config: Document) -> dict[str, int]:
    def size(key: str, if_none: int | None = None) -> int:
        return whole_number(f"The {key} of {name}", if_none if config[key] is None else config[key])

    heads = size("num_attention_heads")
    derived = {"num_key_value_heads": heads, "head_dim": size("hidden_size") // heads}
    return {ours: size(theirs, derived.get(theirs)) for ours, theirs in SIZES.items()}


def _rotary(name: str, config: Document) -> dict[str, object]:
    """As in transformers, `rope_scaling` wins over `rope_parameters`, and both over other keys."""
    key = "rope_scaling" if config["rope_scaling"] else "rope_parameters"
    given = config[key] or {}
    if not isinstance(given, Mapping):
        raise Refused(f"The {key} of {name} must be a JSON object, not {given!r}.")
    rope_type = given.get("rope_type", given.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        _refuse(name, f"{key}.rope_type", rope_type, "any scaling but that of llama3")
    if (part := given.get("partial_rotary_factor")) not in (1, None):
        _refuse(name, f"{key}.partial_rotary_factor", part, "rotating only a part of each head")
    used = _SCALING if rope_type == "llama3" else ()
    for other in given.keys() - {"rope_type", "type", "rope_theta", "partial_rotary_factor", *used}:
        _refuse(name, f"{key}.{other}", given[other], f"this key for the rope_type {rope_type}")
    known = {"original_max_position_embeddings": config["max_position_embeddings"], **given}
    if missing := [each for each in used if each not in known]:
        raise Refused(f"The {key} of {name} lacks {', '.join(missing)}, which llama3 needs.")
    return {
        "rope_theta": given.get("rope_theta", config["rope_theta"]),
        "rope_scaling": {each: known[each] for each in used} or None,
    }


def _sliding_window(name: str, config: Document, layers: int) -> int | None:
    """The window, if any layer has one. The task refuses records that are longer than it."""
    window, types = config["sliding_window"], config["layer_types"]
    if types is not None and (
        not isinstance(types, list)
        or any(one not in ("full_attention", "sliding_attention") for one in types)
    ):
        _refuse(name, "layer_types", types, "such a kind of layer")
    if "use_sliding_window" in config:
        if not config["use_sliding_window"]:
            return None
        first = whole_number(f"The max_window_layers of {name}", config["max_window_layers"], 0)
        if not (first < layers if types is None else "sliding_attention" in types):
            return None
    return None if window is None else whole_number(f"The sliding_window of {name}", window)


def _refuse(name: str, key: str, value: object, feature: str) -> NoReturn:
    shown = json.dumps(value)
    shown = shown if len(shown) <= 80 else f"{shown[:80]}..."
    way_out = (
        "Start from the model that it was made from, which is not quantized."
        if feature == "quantization"
        else f"Choose another model; or, to train this one without it, {_EDIT_A_COPY}."
    )
    raise Refused(
        f"{name} has {key}: {shown}, and the task llama does not implement {feature}. {way_out}"
    )
