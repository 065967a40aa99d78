"""The generation and tokenizer settings that an export copies from the base model."""

import json
from dataclasses import dataclass, field

from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.tasks.huggingface import hub

_TEMPLATE = "chat_template.jinja"
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_BOOKKEEPING = ("transformers_version", "_from_model_config")


@dataclass(frozen=True)
class BaseSettings:
    generation: Document = field(default_factory=dict)  # for generation_config.json
    tokenizer: Document | None = None  # the special tokens and the chat template

    @property
    def stop_tokens(self) -> list[int]:
        stops = self.generation.get("eos_token_id")
        return [x for x in (stops if isinstance(stops, list) else [stops]) if isinstance(x, int)]


def read(name: str | None, tokenizer: Tokenizer | None) -> BaseSettings:
    """Read the settings of the model `name`. If it cannot be found, warn and return none.

    `tokenizer` is the run's tokenizer. If the model has a different one, every setting that names
    a token is left out.
    """
    try:
        if name and (hub.is_pinned(name) or hub.is_model_folder(name)):
            model = hub.ModelFiles(name)
            settings = of_model(model, tokenizer)
            if model.not_cached:
                log.warning(
                    f"The Hub is offline, and its cache has no {', '.join(model.not_cached)} of "
                    f"{name}. If the model has such a file, the export lacks its settings. Export "
                    "again without HF_HUB_OFFLINE."
                )
            return settings
        if not name or files.exists(files.resolve(name)):
            return BaseSettings()  # Random weights, or stock Orbax's.
        problem = f"This run began with {name}, which was not found."
    except (Refused, ReadFailed) as error:
        problem = str(error)
    log.warning(
        f"{problem} So the export gets none of the base model's generation settings, special "
        "tokens or chat template. Put that model back, or export from the directory in which the "
        "run was started."
    )
    return BaseSettings()


def of_model(model: hub.ModelFiles, tokenizer: Tokenizer | None) -> BaseSettings:
    generation = {key: model.config[key] for key in _IDS if model.config.get(key) is not None}
    generation |= model.document(hub.GENERATION_CONFIG) or {}
    generation = {key: x for key, x in generation.items() if key not in _BOOKKEEPING}
    if tokenizer is None:
        return BaseSettings(generation)
    own = model.document(hub.TOKENIZER) if tokenizer.json else None
    ids = vocabulary(tokenizer.name, tokenizer.json) if tokenizer.json else {}
    if own is None or not vocabulary(model.name, json.dumps(own)).items() <= ids.items():
        return BaseSettings({key: x for key, x in generation.items() if not _names_tokens(key)})
    # A chat store has the template and the special tokens that the model was trained with.
    return BaseSettings(generation, None if tokenizer.chat else _tokenizer_settings(model, ids))


def _tokenizer_settings(model: hub.ModelFiles, ids: dict[str, int]) -> Document:
    config = model.document(hub.TOKENIZER_CONFIG) or {}
    if "eos_token" not in config:
        config |= model.document("special_tokens_map.json") or {}
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in config.items()}
    settings: Document = {
        key: x for key, x in texts.items() if key.endswith("_token") and str(x) in ids and x
    }
    template = config.get("chat_template")
    if not template and (file := model.find(_TEMPLATE)):
        template = (files.read(Path(file.path)) or b"").decode(errors="replace")
    return settings | ({"chat_template": template} if template else {})


def _names_tokens(key: str) -> bool:
    return key.endswith(("_id", "_ids", "suppress_tokens", "sequence_bias"))
