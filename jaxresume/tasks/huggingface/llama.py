"""Llama, Qwen and Mistral as Hugging Face stores them, and how that corresponds to `llama`."""

from collections.abc import Mapping

from jaxresume.checkpoint.leaves import Tree
from jaxresume.data.files import DEFAULT_SEQUENCE_LENGTH
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.huggingface import llama_config, model_folder, peft
from jaxresume.tasks.huggingface.llama_config import ARCHITECTURES, FEATURES, SIZES
from jaxresume.tasks.huggingface.pretrained import Pretrained
from jaxresume.tasks.stored_as import StoredAs
from jaxresume.tasks.trained import Trained

_EMBEDDING, _HEAD = "embed_tokens/embedding", "lm_head/kernel"
_QUERY = "layers/self_attn/q_proj/kernel"


def their_name(weight: str) -> StoredAs:
    """How Hugging Face stores one of the task's weights."""
    *modules, last = weight.split("/")
    if modules[0] == "layers":
        modules.insert(1, "{layer}")
    if modules != ["lm_head"]:
        modules.insert(0, "model")
    name = ".".join([*modules, "bias" if last == "bias" else "weight"])
    return StoredAs(name, transposed=last == "kernel")


def read_shape(name: str) -> dict[str, object]:
    return llama_config.read(name, Pretrained(name).config)


def load_weights(name: str, params: Tree, data: TaskData) -> Tree:
    model = Pretrained(name)
    model.require_tokenizer(data, params["embed_tokens"]["embedding"].shape[0])
    embedding, head = their_name(_EMBEDDING).name, their_name(_HEAD).name
    ignore = ["*.rotary_emb.inv_freq"]  # It follows from the config.
    if "lm_head" not in params:
        # Of two tied tensors, a file may hold either one, or both.
        model.require_tied(head, embedding)
        ignore.append(head)
        if embedding not in model.shapes and head in model.shapes:
            embedding = head

    def naming(weight: str) -> str | StoredAs:
        return embedding if weight == _EMBEDDING else their_name(weight)

    return model.read_weights(params, naming, ignore=ignore, by_rows=True)


def export(folder: Path, trained: Trained) -> None:
    """Write a folder that Hugging Face's `transformers` loads."""
    model_folder.require_whole_model(trained, _EMBEDDING)
    model_folder.write(folder, trained, _config(trained), their_name)


def export_adapters(folder: Path, trained: Trained) -> None:
    """Write a folder that `peft` loads."""
    model_folder.require_whole_model(trained, _EMBEDDING)
    peft.write(folder, trained, their_name, tied=() if _HEAD in trained.shapes else [_EMBEDDING])


def _config(trained: Trained) -> Document:
    """config.json in the format of transformers 4, which version 5 and other programs read."""
    keys = _task_keys(trained)
    kind, scaling, window = model_type_for(keys), keys["rope_scaling"], keys["sliding_window"]
    config = {
        "architectures": [ARCHITECTURES[kind]],
        "model_type": kind,
        **{theirs: keys[ours] for ours, theirs in SIZES.items()},
        "hidden_act": "silu",
        "rms_norm_eps": keys["norm_epsilon"],
        "rope_theta": keys["rope_theta"],
        "rope_scaling": scaling and {**scaling, "rope_type": "llama3"},
        "tie_word_embeddings": _HEAD not in trained.shapes,
        "torch_dtype": trained.dtypes[_EMBEDDING].name,
    }
    if kind in ("llama", "qwen3"):
        config["attention_bias"] = keys["qkv_bias"]
    if kind == "llama":
        config["mlp_bias"] = keys["mlp_bias"]
    if kind == "mistral":
        config["sliding_window"] = window
    elif window:
        # The run does not record which layers have the window. Up to this length it has no effect.
        config["max_position_embeddings"] = min(window, keys["context"])
    return config


def _task_keys(trained: Trained) -> Document:
    """The run's task keys, with the defaults that depend on other keys or the data filled in."""
    keys, shapes = trained.arguments, trained.shapes
    head_size = shapes[_QUERY][-1] // keys["heads"]
    return keys | {
        "head_size": head_size,
        "kv_heads": shapes["layers/self_attn/k_proj/kernel"][-1] // head_size,
        "hidden": shapes["layers/mlp/up_proj/kernel"][-1],
        "vocab_size": shapes[_EMBEDDING][0],
        "context": keys["context"] or _trained_length(trained),
    }


def _trained_length(trained: Trained) -> int | None:
    # A run does not record the length of rows that came already cut, as in an .npy file.
    if trained.sequence_length == DEFAULT_SEQUENCE_LENGTH:
        log.warning(
            f"The export's max_position_embeddings is {DEFAULT_SEQUENCE_LENGTH}, the default of "
            "data.sequence_length. If the run's records had another length, write that length "
            "in the export's config.json."
        )
    return trained.sequence_length


def model_type_for(keys: Document) -> str:
    """`task.model_type` if it has the model's features, or else the first type that has."""
    qkv_bias, out_bias, mlp_bias, qk_norm = (keys[feature] for feature in FEATURES)
    fits: Mapping[str, bool] = {
        "llama": qkv_bias == out_bias and not qk_norm and keys["width"] % keys["heads"] == 0,
        "qwen2": qkv_bias and not (out_bias or mlp_bias or qk_norm),
        "qwen3": qk_norm and qkv_bias == out_bias and not mlp_bias,
        "mistral": not (qkv_bias or out_bias or mlp_bias or qk_norm),
    }
    asked = str(keys["model_type"])
    if fits[asked]:
        return asked
    if found := next((kind for kind in fits if fits[kind]), None):
        log.warning(
            f"The model_type {asked} cannot describe this model, so it is exported as {found}."
        )
        return found
    features = ", ".join(f"task.{feature}" for feature in FEATURES if keys[feature])
    raise Refused(
        f"No model type of transformers has exactly these features: {features}. llama has "
        "qkv_bias with out_bias, and mlp_bias, if heads divides width; qwen2 has qkv_bias alone; "
        "qwen3 has qk_norm, and qkv_bias with out_bias. Write a .safetensors file instead."
    )
