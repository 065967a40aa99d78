"""GPT-2 as Hugging Face stores it, and how that corresponds to the task `gpt`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxresume import extras
from jaxresume.config.schema import Config
from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.errors import ReadFailed, Refused

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"

# The task's keys, and theirs.
SHAPE = {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "vocab_size": "vocab_size",
    "context": "n_positions",
}
# What the task does not let vary.
FIXED: dict[str, Any] = {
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


def starts_from_one(config: Config) -> bool:
    """A name goes to the Hub only if it could not be a mistyped path."""
    name = os.path.expanduser(config.init_from or "")
    if config.task.name != "gpt" or not re.fullmatch(r"[^:]+", name):
        return False
    if os.path.exists(name):
        return os.path.isfile(os.path.join(name, CONFIG))
    on_the_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return bool(on_the_hub) and not os.path.isdir(os.path.dirname(name))


def with_shape(config: Config, known: Mapping[str, Any] | None = None) -> Config:
    """The config, with the keys of the model's shape that it leaves out filled in from `known`."""
    given = config.task.model_dump()
    if known is None:
        if not starts_from_one(config):
            return config
        known = _shape(config.init_from or "")
        require_shape(config, known)
    task = {**{key: known[key] for key in SHAPE if key in known}, **given}
    return config.model_copy(update={"task": type(config.task)(**task)})


def require_shape(config: Config, known: Mapping[str, Any]) -> None:
    given = config.task.model_dump()
    if wrong := [key for key in known if given.get(key, known[key]) != known[key]]:
        listed = ", ".join(f"task.{key} {known[key]}, not {given[key]}" for key in wrong)
        raise Refused(f"{config.init_from} has {listed}. Leave those keys out.")


def _shape(name: str) -> dict[str, Any]:
    try:
        theirs = json.loads(_require(name, CONFIG).read_bytes())
        odd = [key for key, usual in FIXED.items() if theirs.get(key, usual) != usual]
        if odd:
            raise Refused(f"{name} is not a plain GPT-2: its {odd[0]} is {theirs[odd[0]]!r}.")
        return {key: theirs[their_key] for key, their_key in SHAPE.items()}
    except (json.JSONDecodeError, KeyError, AttributeError) as error:
        raise Refused(f"The {CONFIG} of {name} is not that of a GPT-2 ({error!r}).") from error


def load_weights(name: str, params: Any, tokenizer: Tokenizer | None) -> Any:
    """In the shapes and shardings of `params`, one leaf at a time."""
    if tokenizer:
        _require_fit(name, tokenizer, len(params["tokens"]["embedding"]))
    safetensors = extras.require("safetensors", "text", "A Hugging Face model")

    def one(path: Any, like: jax.Array) -> jax.Array:
        wanted = their_name(jax.tree_util.keystr(path, simple=True, separator="/"))
        key = wanted if wanted in stored else wanted.removeprefix("transformer.")
        values = np.asarray(file.get_tensor(key), like.dtype)
        if values.shape != like.shape:
            raise Refused(f"{key} of {name} has the shape {values.shape}, not {like.shape}.")
        return jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)

    try:
        with safetensors.safe_open(_require(name, WEIGHTS), "numpy") as file:
            stored = set(file.keys())
            return jax.tree.map_with_path(one, params)
    except safetensors.SafetensorError as error:
        raise Refused(f"Cannot use the {WEIGHTS} of {name}: {error}.") from error


def _require_fit(name: str, tokenizer: Tokenizer, vocab_size: int) -> None:
    if own := _find(name, TOKENIZER):
        theirs = vocabulary(name, own.read_text("utf-8"))
        fits = tokenizer.json is not None and vocabulary(name, tokenizer.json) == theirs
    else:
        fits = vocab_size // 2 < tokenizer.vocab_size <= vocab_size  # It may be padded.
    if not fits:
        raise Refused(
            f"The data was tokenized with {tokenizer.name}, which is not the tokenizer of {name}. "
            f"Run jaxresume prepare with --tokenizer {name}."
        )


def _require(name: str, file: str) -> Path:
    if (found := _find(name, file)) is None:
        raise Refused(f"{name} has no {file}. Save the model again with save_pretrained().")
    return found


def _find(name: str, file: str) -> Path | None:
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file if (folder / file).is_file() else None
    hub = extras.require("huggingface_hub", "text", f"init_from {name}, which is no folder,")
    try:
        return Path(hub.hf_hub_download(name, file))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        raise Refused(f"init_from {name} is neither a path here nor a model on the Hub.") from None
    except (OSError, hub.errors.HfHubHTTPError) as error:
        raise ReadFailed(
            f"init_from {name} is no path here, and could not be fetched from the Hub: {error}"
        ) from error
