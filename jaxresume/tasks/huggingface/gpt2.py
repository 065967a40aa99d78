"""GPT-2 as Hugging Face stores it, and how that corresponds to the task `gpt`."""

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage.files import Path
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.huggingface import hub, llama_config, model_folder, peft
from jaxresume.tasks.huggingface.pretrained import Pretrained
from jaxresume.tasks.trained import Trained
from jaxresume.training.patterns import listed

_EMBEDDING, _HEAD = "tokens/embedding", "lm_head.weight"
_CAUSAL_MASKS = (".attn.bias", ".attn.masked_bias")
# The task's keys, and their names in Hugging Face's config.json.
SHAPE = {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "vocab_size": "vocab_size",
    "context": "n_positions",
}
# The keys of config.json for which the task implements only one value.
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
    """A weight's name in Hugging Face's GPT-2, whose kernels are [inputs, outputs] like ours."""
    return ".".join(["transformer", *(_PARTS.get(part, part) for part in leaf.split("/"))])


def read_shape(name: str) -> dict[str, object]:
    theirs = Pretrained(name).config
    if (kind := str(theirs.get("model_type"))) in llama_config.ARCHITECTURES:
        raise Refused(f"{name} is a {kind} model, not a GPT-2. Set task.name to llama.")
    for key, usual in FIXED.items():
        if theirs.get(key, usual) != usual:
            raise Refused(
                f"{name} is not a plain GPT-2: its {key} is {theirs[key]!r}, and the task gpt "
                f"implements only {usual!r}. Another model needs a jr.Family of your own."
            )
    if missing := [key for key in SHAPE.values() if key not in theirs]:
        raise Refused(f"The {hub.CONFIG} of {name} is not that of a GPT-2: it lacks {missing[0]}.")
    return {key: theirs[their_key] for key, their_key in SHAPE.items()}


def load_weights(name: str, params: Tree, data: TaskData) -> Tree:
    model = Pretrained(name)
    model.require_tokenizer(data, params["tokens"]["embedding"].shape[0])
    stored = model.shapes
    # The first GPT-2 files hold the model without its head, so their names are shorter.
    left_off = "" if their_name(_EMBEDDING) in stored else "transformer."
    names = {x: their_name(x).removeprefix(left_off) for x in leaves.named(params)}
    others = stored.keys() - names.values()
    loaded = model.read_weights(params, names.__getitem__, ignore=["*"], by_rows=True)
    # A GPT-2 with another head, such as a classifier's, is still a start for a language model.
    if unused := sorted(x for x in others if x != _HEAD and not x.endswith(_CAUSAL_MASKS)):
        log.warning(f"These weights of {name} are not used: {listed(unused)}.")
    return loaded


def export(folder: Path, trained: Trained) -> None:
    """Write a folder that Hugging Face's `transformers` loads."""
    model_folder.require_whole_model(trained, _EMBEDDING)
    vocab_size, context = (trained.shapes[f"{n}/embedding"][0] for n in ("tokens", "positions"))
    shape = {**trained.arguments, "vocab_size": vocab_size, "context": context}
    config = {
        "architectures": ["GPT2LMHeadModel"],
        **FIXED,
        **{theirs: shape[key] for key, theirs in SHAPE.items()},
        **dict.fromkeys(["embd_pdrop", "resid_pdrop"], trained.arguments["dropout"]),
        "attn_pdrop": 0.0,
    }
    model_folder.write(folder, trained, config, their_name)


def export_adapters(folder: Path, trained: Trained) -> None:
    """Write a folder that `peft` loads."""
    model_folder.require_whole_model(trained, _EMBEDDING)
    peft.write(folder, trained, their_name, tied=[_EMBEDDING])
