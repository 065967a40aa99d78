"""A tiny chat model to take the place of one on the Hub."""

import json

from tests.pretrained.models import QWEN2, qwen2_tensors, write_model
from tests.tokens.chats import TEMPLATES, chat_tokenizer


def write_chat_model(folder):
    """Give the folder the Hub model's name: a path that exists is never looked up on the Hub."""
    chat_tokenizer(folder, TEMPLATES["by index"], eos_token="<end>")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tensors = {name: x for name, x in qwen2_tensors().items() if not name.endswith("bias")}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][: len(vocabulary)]
    config = {key: value for key, value in QWEN2.items() if key != "rope_scaling"} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 2048,
        "eos_token_id": vocabulary["<end>"],
    }
    write_model(folder, tensors, config)
    return folder
