"""What `transformers` 5 changes in a `tokenizer.json`, by the class that its settings name.

Most classes use the file as it is. These two keep its vocabulary, and split text by rules of their
own. So SmolLM2 gets other tokens for a blank line before a digit than its file alone would give.
"""

import json

from jaxresume.storage.documents import Document

# For these model types, transformers does not believe a class that belongs to another model.
_TYPES_WITH_OWN_CLASS = ("mistral", "mixtral", "ministral", "qwen2", "phi3")
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


def as_transformers_loads(
    text: str, settings: Document, model_type: object
) -> tuple[str, Document]:
    """The text of a `tokenizer.json` and the settings of its `tokenizer_config.json`."""
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if name not in _DEFAULT_TOKENS or model_type in _TYPES_WITH_OWN_CLASS:
        return text, settings
    described = json.loads(text)
    add_prefix_space = settings.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        splitter = {
            "type": "ByteLevel",
            "add_prefix_space": bool(add_prefix_space),
            "trim_offsets": True,
            "use_regex": True,
        }
    elif "ByteLevel" in json.dumps([described.get("pre_tokenizer"), described.get("decoder")]):
        return text, settings
    else:
        scheme = "always" if settings.get("legacy") else "first"
        splitter = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "never" if add_prefix_space is False else scheme,
            "split": False,
        }
    described |= {"normalizer": None, "pre_tokenizer": splitter}
    return json.dumps(described, ensure_ascii=False), {**_DEFAULT_TOKENS[name], **settings}
