"""A run's LoRA adapters, as `peft` stores them."""

import os
from collections.abc import Collection

from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import files
from jaxresume.storage.files import Path
from jaxresume.tasks.huggingface import base_settings, hub, model_folder
from jaxresume.tasks.stored_as import Naming, StoredAs, stored_as
from jaxresume.tasks.trained import Trained

_PREFIX = "base_model.model"
# What peft calls the two matrices, for each kind of weight that it can adapt.
_MATRICES = {
    "kernel": ("lora_A.weight", "lora_B.weight"),
    "embedding": ("lora_embedding_A", "lora_embedding_B"),
}
_INSTEAD = "Write the whole model with --transformers instead."


def write(folder: Path, trained: Trained, naming: Naming, tied: Collection[str]) -> None:
    """Write the adapters, and every module that `also_train` trained in full.

    `naming` maps the model's weights to tensors.
    `tied` names the embeddings that are also the model's output layer.
    """
    lora = trained.lora
    assert lora is not None, "`export` refuses a run without adapters."
    forms = {name: stored_as(naming, name) for name in trained.shapes}
    module_of = {name: form.name.rpartition(".")[0] for name, form in forms.items()}
    trained_modules = {module_of[name] for name in forms if lora.trains_whole(name)}
    saved_whole = [name for name in forms if module_of[name] in trained_modules]
    _require_expressible(lora.adapters, saved_whole, tied)

    def modules(weights: Collection[str]) -> set[str]:
        return {
            tensor.rpartition(".")[0]
            for name in weights
            for tensor in forms[name].tensors(trained.shapes[name])
        }

    tensors = {x: StoredAs(f"{_PREFIX}.{forms[x].name}", forms[x].transposed) for x in saved_whole}
    for weight, pair in lora.adapters.items():
        for ours, theirs in zip(pair, _MATRICES[_kind(weight)], strict=True):
            tensors[ours] = StoredAs(f"{_PREFIX}.{module_of[weight]}.{theirs}", transposed=True)
    base, revision = _base_model(trained.base_model)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _shortest(modules(lora.adapters), modules(forms)),
        "modules_to_save": sorted(modules(saved_whole)) or None,
        # GPT-2 keeps its matrices as [inputs, outputs].
        "fan_in_fan_out": any(
            _kind(name) == "kernel" and not forms[name].transposed for name in lora.adapters
        ),
        "inference_mode": True,
    }
    model_folder.write_json(folder / hub.ADAPTER_CONFIG, config)
    tokenizer = trained.tokenizer()
    of_base = base_settings.read(trained.first_model, tokenizer)
    settings = model_folder.tokenizer_config(tokenizer, of_base.tokenizer)
    model_folder.write_tokenizer(folder, tokenizer, settings)
    _warn_of_other_stops(tokenizer, of_base.stop_tokens)
    trained.write_safetensors(folder / hub.ADAPTER_WEIGHTS, tensors.__getitem__, only=tensors)


def _warn_of_other_stops(tokenizer: Tokenizer | None, of_base: Collection[int]) -> None:
    """Warn if the base model would not stop at the token that ends an answer."""
    # peft reads no generation config from the adapters' folder.
    if tokenizer and tokenizer.chat and not set(tokenizer.stop_tokens) <= set(of_base):
        log.warning(
            "peft stops generating where the base model does, which may be after the end of an "
            f"answer. Call model.generate(..., eos_token_id={list(tokenizer.stop_tokens)}), or "
            "write a model that stops by itself with --transformers."
        )


def _require_expressible(
    adapted: Collection[str], saved_whole: Collection[str], tied: Collection[str]
) -> None:
    for name in tied:
        if name in adapted or name in saved_whole:
            raise Refused(
                f"This run changed {name}, which is also the model's last layer. peft would "
                f"change only one of the two. {_INSTEAD}"
            )
    for name in adapted:
        if _kind(name) not in _MATRICES:
            raise Refused(f"peft has no adapter for a weight such as {name}. {_INSTEAD}")
        if name in saved_whole:
            raise Refused(
                f"{name} has an adapter, and train.lora.also_train names another weight of its "
                f"layer. peft cannot do both for one layer. {_INSTEAD}"
            )


def _kind(weight: str) -> str:
    return weight.rpartition("/")[2]


def _shortest(targets: set[str], modules: set[str]) -> list[str]:
    """Shorten each target to its last part, such as `q_proj`, unless other modules end in it."""
    ambiguous = {name.rpartition(".")[2] for name in modules - targets}
    last_parts = {name: name.rpartition(".")[2] for name in targets}
    return sorted({name if last in ambiguous else last for name, last in last_parts.items()})


def _base_model(init_from: str | None) -> tuple[str | None, str | None]:
    """The name and the revision of the model that the adapters belong to."""
    on_the_hub = hub.on_the_hub(init_from) if init_from else None
    if on_the_hub and on_the_hub[1]:
        return on_the_hub
    if init_from and hub.is_model_folder(init_from):
        is_local = os.path.exists(path := os.path.expanduser(init_from))
        return os.path.abspath(path) if is_local else init_from, None
    if init_from and not files.exists(files.resolve(init_from)):
        unless = " Unless that is a name on the Hub, peft will not find it." * bool(on_the_hub)
        log.warning(
            f"These adapters belong to {init_from}, which was not found.{unless} Set "
            f"base_model_name_or_path in {hub.ADAPTER_CONFIG} to where that model is, or export "
            "from the directory in which the run was started."
        )
        return init_from, None
    log.warning(
        f"These adapters fit only the weights that the run began with ({init_from or 'random ones'}"
        "), and those are not a Hugging Face model. So base_model_name_or_path is left "
        "empty. Use --transformers to write a model that needs no base model."
    )
    return None, None
