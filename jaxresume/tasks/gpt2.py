"""GPT-2 as Hugging Face stores it, and how that corresponds to the task `gpt`."""

import json

import jax
import numpy as np

from jaxresume import extras
from jaxresume.checkpoint.leaves import Tree
from jaxresume.data.mixture import members_of
from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.tasks import hub
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.hub import CONFIG, WEIGHTS
from jaxresume.tasks.trained import Trained

# The task's keys, and theirs.
SHAPE = {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "vocab_size": "vocab_size",
    "context": "n_positions",
}
# What the task does not let vary.
FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_PARTS = {
    "tokens": "wte",
    "positions": "wpe",
    "blocks": "h",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
    "norm": "ln_f",
    **dict.fromkeys(["embedding", "kernel", "scale"], "weight"),
}


def their_name(leaf: str) -> str:
    """Their linear layers are [inputs, outputs] too, so only the names differ."""
    return ".".join(["transformer", *(_PARTS.get(part, part) for part in leaf.split("/"))])


def read_shape(name: str) -> dict[str, object]:
    try:
        theirs = json.loads(hub.require(name, CONFIG).read_bytes())
        odd = [key for key, usual in FIXED.items() if theirs.get(key, usual) != usual]
        if odd:
            raise Refused(f"{name} is not a plain GPT-2: its {odd[0]} is {theirs[odd[0]]!r}.")
        return {key: theirs[their_key] for key, their_key in SHAPE.items()}
    except (json.JSONDecodeError, KeyError, AttributeError) as error:
        raise Refused(f"The {CONFIG} of {name} is not that of a GPT-2 ({error!r}).") from error


def load_weights(name: str, params: Tree, data: TaskData) -> Tree:
    """In the shapes and shardings of `params`, one leaf at a time."""
    if tokenizer := members_of(data.train)[0].tokenizer:
        hub.require_tokenizer(name, tokenizer, len(params["tokens"]["embedding"]))
    safetensors = extras.require("safetensors", "text", "A Hugging Face model")

    def one(path: tuple[object, ...], like: jax.Array) -> jax.Array:
        wanted = their_name(jax.tree_util.keystr(path, simple=True, separator="/"))
        key = wanted if wanted in stored else wanted.removeprefix("transformer.")
        values = np.asarray(file.get_tensor(key), like.dtype)
        if values.shape != like.shape:
            raise Refused(f"{key} of {name} has the shape {values.shape}, not {like.shape}.")
        return jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)

    try:
        with safetensors.safe_open(hub.require(name, WEIGHTS), "numpy") as file:
            stored = set(file.keys())
            return jax.tree.map_with_path(one, params)
    except safetensors.SafetensorError as error:
        raise Refused(f"Cannot use the {WEIGHTS} of {name}: {error}.") from error


def export(folder: files.Path, trained: Trained) -> None:
    """Write a folder that Hugging Face's `transformers` loads."""
    if "tokens/embedding" not in trained.shapes:
        raise Refused("Only the params or the ema of the task gpt make a transformers model.")
    vocab_size, context = (trained.shapes[f"{n}/embedding"][0] for n in ("tokens", "positions"))
    shape = {**trained.arguments, "vocab_size": vocab_size, "context": context}
    tokenizer = trained.tokenizer()
    config = {
        "architectures": ["GPT2LMHeadModel"],
        **FIXED,
        **{theirs: shape[key] for key, theirs in SHAPE.items()},
        **dict.fromkeys(["embd_pdrop", "resid_pdrop"], trained.arguments["dropout"]),
        "attn_pdrop": 0.0,
        **dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer and tokenizer.end_of_text),
    }
    documents = {CONFIG: config}
    if tokenizer and tokenizer.json:
        end = tokenizer.decode([tokenizer.end_of_text])
        documents[hub.TOKENIZER] = json.loads(tokenizer.json)
        documents[hub.TOKENIZER_CONFIG] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "bos_token": end,
            "eos_token": end,
        }
    for name, document in documents.items():
        files.write(folder / name, json.dumps(document, indent=1).encode())
    trained.write_safetensors(folder / WEIGHTS, their_name)
