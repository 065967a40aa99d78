"""What `transformers` 5 changes in a `tokenizer.json`, by the class that it loads the file with.

Most classes use the file as it is. These three keep its vocabulary, and split text by rules of
their own. So SmolLM2 gets other tokens for a blank line before a digit than its file would give.
"""

import json

from jaxresume.storage.documents import Document

# For these model types, transformers ignores a tokenizer class that belongs to another model.
_TYPES_WITH_OWN_CLASS = ("mistral", "mixtral", "ministral", "phi3")
_QWEN2 = "Qwen2Tokenizer"
_TYPES_OF_QWEN2 = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    _QWEN2: dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|endoftext|>"),
}


def as_transformers_loads(
    text: str, settings: Document, model_type: object
) -> tuple[str, Document]:
    """The text of `tokenizer.json` and the settings, with the changes of `transformers`."""
    name = _class_name(settings, model_type)
    if name not in _DEFAULT_TOKENS:
        return text, settings
    described = json.loads(text)
    described["normalizer"] = None
    add_prefix_space = settings.get("add_prefix_space")
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(add_prefix_space),
        "trim_offsets": True,
        "use_regex": True,
    }
    if name == "GPT2Tokenizer":
        described["pre_tokenizer"] = byte_level
    elif name == _QWEN2:
        pattern = {"Regex": _QWEN2_WORDS}
        words = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        steps = [words, {**byte_level, "use_regex": False}]
        described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        described |= {"normalizer": {"type": "NFC"}, "decoder": byte_level}
        described["model"] |= {"unk_token": None, "byte_fallback": False, "ignore_merges": False}
    elif "ByteLevel" in json.dumps([described.get("pre_tokenizer"), described.get("decoder")]):
        return text, settings
    else:
        scheme = "always" if settings.get("legacy") else "first"
        described["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "never" if add_prefix_space is False else scheme,
            "split": False,
        }
    return json.dumps(described, ensure_ascii=False), {**_DEFAULT_TOKENS[name], **settings}


def _class_name(settings: Document, model_type: object) -> str:
    """The class that `AutoTokenizer` picks. Empty if it ignores the class in the settings."""
    named = str(settings.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type == "qwen2" or (model_type in _TYPES_OF_QWEN2 and not named):
        return _QWEN2
    # Other models, such as Qwen3.5, name this class and have rules of their own in the file.
    if named == _QWEN2 and model_type not in (None, "llama", *_TYPES_OF_QWEN2):
        return ""
    return "" if model_type in _TYPES_WITH_OWN_CLASS else named
