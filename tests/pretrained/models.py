"""Tiny Hugging Face folders, written without torch and without the product."""

import json
import sysconfig
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

TEXT = Path(sysconfig.get_path("stdlib"), "LICENSE.txt")
QWEN2 = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "vocab_size": 256,
    "max_position_embeddings": 64,
    "rope_theta": 500.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    },
    "tie_word_embeddings": True,
}
_LAYER = {
    "input_layernorm.weight": (16,),
    "post_attention_layernorm.weight": (16,),
    **{f"self_attn.{x}_proj.weight": (n, 16) for x, n in zip("qkvo", (16, 8, 8, 16), strict=True)},
    **{f"self_attn.{x}_proj.bias": (n,) for x, n in zip("qkv", (16, 8, 8), strict=True)},
    "mlp.gate_proj.weight": (24, 16),
    "mlp.up_proj.weight": (24, 16),
    "mlp.down_proj.weight": (16, 24),
}


def random(shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.normal(0, 0.3, shape), dtype) for name, shape in shapes.items()}


def qwen2_tensors(dtype="float32", seed=0):
    shapes = {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in _LAYER.items()}
    shapes |= {"model.embed_tokens.weight": (256, 16), "model.norm.weight": (16,)}
    return random(shapes, dtype, seed)


def write_model(folder, tensors, config=QWEN2, files=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if files == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return str(folder)
    names = [f"model-{n + 1:05}-of-{files:05}.safetensors" for n in range(files)]
    file_of = {tensor: names[n % files] for n, tensor in enumerate(tensors)}
    for name in names:
        save_file({x: tensors[x] for x in tensors if file_of[x] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    return str(folder)


def stored_tensors(folder):
    return {x: y for file in folder.glob("*.safetensors") for x, y in load_file(file).items()}


def text_config(folder, task, steps=1, **more):
    """A run on the bytes of a text. Unless `optimizer` is given, it changes no weight."""
    return {
        "run_dir": str(folder / "run"),
        "task": task,
        "data": {"train": str(TEXT), "batch_size": 4, "sequence_length": 16},
        "optimizer": {"name": "sgd", "learning_rate": 0},
        **more,
        "train": {"steps": steps, **more.get("train", {})},
    }
